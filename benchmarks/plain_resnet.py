"""ResNet-18 as a user of Flax NNX would write it. It knows nothing of jtrace."""

import itertools

import jax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(inputs, outputs, (3, 3), stride, use_bias=False, rngs=rngs)
        self.first_norm = nnx.BatchNorm(outputs, rngs=rngs)
        self.second = nnx.Conv(outputs, outputs, (3, 3), use_bias=False, rngs=rngs)
        self.second_norm = nnx.BatchNorm(outputs, rngs=rngs)
        projection = [
            nnx.Conv(inputs, outputs, (1, 1), stride, use_bias=False, rngs=rngs),
            nnx.BatchNorm(outputs, rngs=rngs),
        ]
        self.shortcut = nnx.Sequential(*projection) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.relu(self.first_norm(self.first(x)))
        y = self.second_norm(self.second(y))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Conv(3, 64, (7, 7), 2, use_bias=False, rngs=rngs)
        self.stem_norm = nnx.BatchNorm(64, rngs=rngs)
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.blocks = nnx.Sequential(*(Block(a, b, b // a, rngs) for a, b in itertools.pairwise(widths)))
        self.head = nnx.Linear(512, 1000, rngs=rngs)
        self.eval()

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem_norm(self.stem(x))), (3, 3), (2, 2), "SAME")
        return self.head(self.blocks(x).mean((1, 2)))
