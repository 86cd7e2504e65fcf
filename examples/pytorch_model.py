"""A PyTorch network, explained as it is. It needs the `torch` extra. Usage: pytorch_model.py [BUDGET]"""

import sys

import jax
import timm

import jtrace

module = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
model = jtrace.from_torch(module)

# The image is channels last here, and channels first when it reaches the module.
steps = jtrace.models.Preprocessing()
x = steps.normalize(steps.resize(jtrace.read_image(jtrace.sample_photo())))

best = jtrace.trace(model, x, budget=int(sys.argv[1]) if len(sys.argv) > 1 else 1000, progress=True)
pixels = jtrace.spi(model, x, key=jax.random.key(0), estimator="marginal", paths=2, steps=20)
print(f"Class {best.target}: SPI reaches {jtrace.normalized_score(model, x, pixels, best):.0%} of TRACE")
