"""What does a segmenter look at to label one region? This one marks pixels that have a bright spot to their left."""

import jax
import numpy as np

import jtrace

REACH = 12


def segment(batch):
    """A dict of outputs, with (n, H, W, 2) logits for the classes "lit" and "dark"."""
    padding = [(0, 0), (1, 1), (REACH - 1, 0), (0, 0)]
    light = jax.lax.reduce_window(batch, 0.0, jax.lax.add, (1, 3, REACH, 1), (1, 1, 1, 1), padding)
    return {"logits": jax.numpy.concatenate([light - 2, 2 - light], -1), "brightness": batch.mean((1, 2, 3))}


image, region = np.zeros((32, 32, 1), np.float32), np.zeros((32, 32), bool)
image[8:12, 8:12] = image[24:28, 20:24] = 1
region[8:12, 16:20] = True


def mean_probability(output, target):
    return jax.nn.softmax(output["logits"])[..., target].mean(where=region)


best = jtrace.trace(segment, image, 0, features=8, output=mean_probability, budget=1000)
print("The region is lit by the patch at row {} and column {}".format(*divmod(int(best.order[-1]), 8)))
