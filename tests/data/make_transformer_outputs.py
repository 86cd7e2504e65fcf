"""Stores what timm and Transformers compute for the ViTs, ConvNeXt and BERTs, for tests that run without PyTorch.

It also saves a tiny random model of each of Transformers' kinds in small/. It needs the `torch` extra.
"""

import json
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

import jtrace

HERE = Path(__file__).parent
TIMM = ["vit_tiny_patch16_224.augreg_in21k_ft_in1k", "deit_tiny_patch16_224.fb_in1k", "convnext_atto.d2_in1k"]
SENTENCE = "A dull plot, but the naïve acting is unforgettable."
VOCABULARY = "[PAD] [UNK] [CLS] [SEP] [MASK] a dull plot , but the naive act ##ing is un ##forget ##table . good bad"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
NAMES = {"id2label": {0: "bad", 1: "good", 2: "odd"}}
PHOTO = Image.open(jtrace.sample_photo()).convert("RGB")
outputs = {}


def store(name, x, logits, sample):
    (gradient,) = torch.autograd.grad(logits.max(), x)
    outputs[f"{name}/logits"] = logits.detach().numpy()
    outputs[f"{name}/input"], outputs[f"{name}/gradient"] = (sample(one.detach()).numpy() for one in (x, gradient))


def some_pixels(image):
    return image.permute(1, 2, 0)[::7, ::7]


def store_image_model(name, place):
    model = transformers.AutoModelForImageClassification.from_pretrained(place).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(place, backend="pil")
    x = processor(PHOTO, return_tensors="pt")["pixel_values"][0].requires_grad_()
    store(name, x, model(x[None]).logits[0], some_pixels)


def store_text_model(name, place, *pair):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(place).eval()
    encoded = transformers.AutoTokenizer.from_pretrained(place)(SENTENCE, *pair, return_tensors="pt")
    ids = encoded.pop("input_ids")
    x = model.get_input_embeddings()(ids)[0].detach().requires_grad_()
    store(name, x, model(inputs_embeds=x[None], **encoded).logits[0], lambda rows: rows.norm(dim=-1))
    outputs[f"{name}/input"] = ids[0].numpy()


def save_small(name, model):
    for parameter in model.parameters():  # biases and norms start out as constants
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(HERE / "small" / name)
    return HERE / "small" / name


torch.manual_seed(0)
words = {word: index for index, word in enumerate(VOCABULARY.split())}
text = SIZES | NAMES | {"vocab_size": len(words), "max_position_embeddings": 64}

folder = save_small(
    "bert", transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=24, **text))
)
transformers.BertTokenizer(words).save_pretrained(folder)
store_text_model("bert", folder, "good acting")

config = transformers.DistilBertConfig(hidden_dim=24, **text)
folder = save_small("distilbert", transformers.DistilBertForSequenceClassification(config))
(folder / "vocab.txt").write_text("\n".join(words) + "\n")
(folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
store_text_model("distilbert", folder)

config = transformers.ViTConfig(intermediate_size=24, image_size=32, patch_size=8, **SIZES, **NAMES)
folder = save_small("vit", transformers.ViTForImageClassification(config))
transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
store_image_model("vit", folder)

store_image_model("google/vit-base-patch16-224", "google/vit-base-patch16-224")
sentiment = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
store_text_model(sentiment, sentiment)
for name in TIMM:
    model = timm.create_model(name, pretrained=True).eval()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PHOTO).requires_grad_()
    store(f"timm/{name}", x, model(x[None])[0], some_pixels)
np.savez_compressed(HERE / "transformer_outputs.npz", **outputs)
