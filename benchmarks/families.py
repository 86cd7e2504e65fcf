"""One network of each bundled family, and the methods that do not apply to it."""

IMAGE_FAMILIES = ["resnet18", "resnext50_32x4d", "vgg16", "inception_v3", "vit_tiny_patch16_224", "convnext_atto"]
FAMILIES = [*IMAGE_FAMILIES, "distilbert"]
LACKING = {
    "grad_cam": "mlp",
    "full_grad": "mlp",
    "guided_backprop": "mlp|patch|convnext",
    "lrp": "patch|convnext|bert",
    "attention_rollout": "^(?!.*(patch|bert))",
}
"""For each method that needs something of a network, a pattern of the architectures that lack it."""
