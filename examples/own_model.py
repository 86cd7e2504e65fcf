"""Your own NNX and Linen models, explained as they are."""

import jax
from flax import linen, nnx

import jtrace


class NNXNetwork(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 8, (3, 3), strides=2, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, 5, rngs=rngs)

    def __call__(self, x):
        x = jax.nn.relu(self.conv(x))
        return self.head(self.dropout(x.mean((1, 2))))


class LinenNetwork(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Conv(8, (3, 3), strides=2)(x))
        return linen.Dense(5)(jax.nn.relu(x).mean((1, 2)))


key = jax.random.key(0)
x = jax.random.normal(key, (28, 28, 3))

nnx_model = NNXNetwork(nnx.Rngs(0))
nnx_model.eval()
module = LinenNetwork()
linen_model = jtrace.bind(module.apply, module.init(key, x[None], train=False), train=False)

for name, model in {"NNX": nnx_model, "Linen": linen_model}.items():
    best = jtrace.trace(model, x, features=3)
    share = jtrace.normalized_score(model, x, jtrace.grad_cam(model, x), best)
    print(f"{name}: Grad-CAM reaches {share:.0%} of the exact optimum")
