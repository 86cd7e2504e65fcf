"""Why does ResNet-18 see a cat? Usage: explain_photo.py [MODEL]"""

import sys

import jax

import jtrace

model = jtrace.models.load(sys.argv[1] if len(sys.argv) > 1 else "resnet18")
x = model.preprocess(jtrace.read_image(jtrace.sample_photo()))

best = jtrace.trace(model, x, budget=1000, progress=True)
pixels = jtrace.spi(model, x, key=jax.random.key(0), estimator="marginal", paths=10, progress=True)

print(f"{model.labels[best.target]}: TRACE's area between LeRF and MoRF is {best.score:.3f}")
print(f"SPI's order of patches reaches {jtrace.normalized_score(model, x, pixels, best):.0%} of it")
jtrace.plot.heatmaps({"TRACE": best, "SPI": pixels}, model.to_image(x)).savefig("maps.png")
jtrace.plot.animation(best, model.to_image(x), "deletion.gif")
