"""Writes landscapes.npz: ResNet-18's logits and probabilities of three cats, for every subset of a 4x4 grid.

The input is the bundled photo at 112 pixels. Bit j of an index is set when patch j is kept.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jtrace
from jtrace.inputs.features import grid
from jtrace.scoring.masks import make_masker, with_table

CATS, BATCH = np.array([281, 282, 285]), 16

model = jtrace.models.load("resnet18")
steps = jtrace.models.Preprocessing(size=(112, 112))
x = jnp.asarray(steps.normalize(steps.resize(jtrace.read_image(jtrace.sample_photo()))))
masker = with_table(make_masker(model, x, 0, "logit", None, grid(x, 4), BATCH), 2**16)
logits_of = jax.jit(type(masker.table).outputs)
masks = (np.arange(2**16)[:, None] >> np.arange(16)) % 2 == 1
logits = np.concatenate(
    [logits_of(masker.table, masker.scorer.model.constants, part)[0][:, 0] for part in masks.reshape(-1, BATCH, 16)]
)
tables = {"logit": logits[:, CATS].T, "probability": np.asarray(jax.nn.softmax(logits))[:, CATS].T}
np.savez_compressed(
    Path(__file__).with_name("landscapes.npz"), **{name: np.float16(one) for name, one in tables.items()}
)
