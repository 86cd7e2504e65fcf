"""The bundled networks by name, and the pretrained weights that a bare name stands for."""

from typing import Any

from jtrace.models import bert, convnext, resnet, vgg, vit
from jtrace.models.inception import InceptionV3

IMAGE_ARCHITECTURES: dict[str, Any] = {
    **dict.fromkeys(resnet.PLANS, resnet.ResNet),
    **dict.fromkeys(vgg.PLANS, vgg.VGG),
    "inception_v3": InceptionV3,
    **dict.fromkeys(vit.PLANS, vit.ViT),
    **dict.fromkeys(convnext.PLANS, convnext.ConvNeXt),
}
ARCHITECTURES: dict[str, Any] = IMAGE_ARCHITECTURES | dict.fromkeys(bert.PLANS, bert.Bert)
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# timm's tag for each architecture whose name begins so. The first match counts.
_TAGS = {
    "vit_": "augreg_in21k_ft_in1k",
    "deit_": "fb_in1k",
    "convnext_atto": "d2_in1k",
    "convnext_femto": "d1_in1k",
    "convnext_pico": "d1_in1k",
    "convnext_nano": "d1h_in1k",
    "convnext_": "fb_in1k",
    "": "tv_in1k",
}


def default_repository(architecture: str) -> str:
    if architecture == "distilbert":
        return SENTIMENT_MODEL
    if architecture == "bert":
        raise ValueError("BERT has no default classifier. Give the hub id or the folder of a fine-tuned one.")
    tag = next(tag for start, tag in _TAGS.items() if architecture.startswith(start))
    return f"timm/{architecture}.{tag}"
