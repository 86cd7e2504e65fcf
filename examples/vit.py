"""A vision transformer, explained without ever showing it a grey patch. Usage: vit.py [MODEL]"""

import sys

import jtrace

model = jtrace.models.load(sys.argv[1] if len(sys.argv) > 1 else "vit_tiny_patch16_224")
x = model.preprocess(jtrace.read_image(jtrace.sample_photo()))

# Each feature is a block of 2 x 2 patches, whose tokens are left out when it is deleted.
grid = len(x) // (2 * model.patch_size)
best = jtrace.trace(model, x, features=grid, reference=jtrace.references.drop, budget=1000, progress=True)
tokens = jtrace.grad_cam(model, x)

print(f"{model.labels[best.target]}: Grad-CAM reaches {jtrace.normalized_score(model, x, tokens, best):.0%} of TRACE")
jtrace.plot.heatmaps({"TRACE": best, "Grad-CAM": tokens}, model.to_image(x)).savefig("vit.png")
