"""The encoder block that ViT and BERT share."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jtrace.graph.taps import Tap, no_tap
from jtrace.models.layers import Layers, Mlp

_IGNORED = -1e30  # the attention logit of a token that is not there


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A transformer's sizes. `hidden` is the width inside its MLPs, and `epsilon` that of its norms."""

    width: int
    depth: int
    heads: int
    hidden: int
    epsilon: float


class Attention(nnx.Module):
    def __init__(self, sizes: Encoder, make: Layers) -> None:
        self.heads = sizes.heads
        self.qkv = make.dense(sizes.width, 3 * sizes.width)
        self.proj = make.dense(sizes.width, sizes.width)

    def __call__(self, x: jax.Array, present: jax.Array | None = None) -> jax.Array:
        """(n, tokens, width) to the same. `present`, (n, tokens), says which tokens may be attended to."""
        projected = self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1)
        queries, keys, values = jnp.unstack(projected.transpose(2, 0, 3, 1, 4))
        logits = (queries * queries.shape[-1] ** -0.5 @ keys.mT).astype(jnp.float32)
        if present is not None:
            logits = jnp.where(present[:, None, None], logits, _IGNORED)
        mixed = jax.nn.softmax(logits).astype(values.dtype) @ values
        return self.proj(mixed.swapaxes(1, 2).reshape(x.shape))


class Block(nnx.Module):
    """Attention and an MLP, each added to a float32 stream. ViT's norms come before them, and BERT's after."""

    def __init__(self, sizes: Encoder, make: Layers, *, norms_first: bool) -> None:
        self.norms_first = norms_first
        self.norm1 = make.layer_norm(sizes.width, sizes.epsilon)
        self.attn = Attention(sizes, make)
        self.norm2 = make.layer_norm(sizes.width, sizes.epsilon)
        self.mlp = Mlp(sizes.width, sizes.hidden, make)

    def __call__(self, x: jax.Array, present: jax.Array | None = None, tap: Tap = no_tap) -> jax.Array:
        if self.norms_first:
            x = x + self.attn(tap("norm1", self.norm1(x)), present)
            return tap("", x + self.mlp(tap("norm2", self.norm2(x))))
        x = tap("norm1", self.norm1(x + self.attn(x, present)))
        return tap("", self.norm2(x + self.mlp(x)))
