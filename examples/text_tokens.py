"""A sentiment classifier, trained on made-up sentences and explained token by token."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jtrace

WORDS = ["[pad]", "[mask]", "great", "lovely", "dull", "awful", "the", "film", "was", "and", "plot", "quite"]
PAD, MASK, LENGTH = 0, 1, 8

random = np.random.default_rng(0)
sentences = random.choice([PAD, MASK, *range(6, len(WORDS))], (512, LENGTH))
verdicts = random.integers(2, 6, 512)
sentences[np.arange(512), random.integers(LENGTH, size=512)] = verdicts
labels = (verdicts < 4).astype(int)


def from_tokens(weights, tokens):
    return jnp.tanh(weights["embedding"][tokens]).sum(1) @ weights["head"]


def loss(weights):
    return optax.softmax_cross_entropy_with_integer_labels(from_tokens(weights, sentences), labels).mean()


@jax.jit
def train(weights, state):
    updates, state = optimizer.update(jax.grad(loss)(weights), state)
    return optax.apply_updates(weights, updates), state


weights = {"embedding": jnp.asarray(random.normal(0, 0.1, (len(WORDS), 8))), "head": jnp.zeros((8, 2))}
optimizer = optax.adam(0.03)
state = optimizer.init(weights)
for _ in range(100):
    weights, state = train(weights, state)

words = ["the", "plot", "was", "quite", "dull", "[pad]", "[pad]", "[pad]"]
tokens = np.array([WORDS.index(word) for word in words])

# TRACE swaps tokens for the mask token. Id -1 keeps padding in place.
features = np.where(tokens == PAD, -1, np.arange(LENGTH))
best = jtrace.trace(jtrace.bind(from_tokens, weights), tokens, features=features, reference=MASK)

# Gradient methods start from the embeddings that the model looks up.
paths = jtrace.spi(jtrace.bind(from_tokens, weights), tokens, reference=MASK, key=jax.random.key(0))

for word, rank, value in zip(words[:5], best.values, paths.values, strict=False):
    print(f"{word:6} TRACE rank {rank:.0f}   SPI {value:+.2f}")
print("Most important:", words[best.order[-1]], "and", words[paths.values.argmax()])
