"""Small random networks, made of the layers that passes rewrite and of those that they must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.custom_vjp
def halved_backwards(x):
    return jnp.tanh(x)


halved_backwards.defvjp(lambda x: (jnp.tanh(x), None), lambda _, gradient: (gradient / 2,))


class Drawing:
    """Draws a network one layer at a time. Layers are functions of all weights and of an (n, *space, C) batch."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.rank = (2, 2, 1, 2, 3)[seed % 5]
        sides = {1: (24, 40), 2: (14, 22), 3: (6, 9)}[self.rank]
        self.input_shape = (*self.random.integers(*sides, self.rank).tolist(), 3)
        self.weights, self.layers, self.shape = [], [], self.input_shape

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def weight(self, *shape, centre=0.0, scale=0.3):
        self.weights.append(np.float32(centre + scale * self.random.standard_normal(shape)))
        return len(self.weights) - 1

    def per_channel(self, **settings):
        return self.weight(*[1] * len(self.shape), self.shape[-1], **settings)

    def add(self, layer):
        self.layers.append(layer)
        self.shape = jax.eval_shape(layer, self.weights, jnp.zeros((1, *self.shape), jnp.float32)).shape[1:]

    def convolution(self, keep_shape=False):
        rank, inputs = self.rank, self.shape[-1]
        kinds = ("plain", "plain", "plain", "grouped", "dilated")
        kind = self.pick(*kinds, *() if keep_shape else ("strided", "strided", "transposed", "valid", "uneven"))
        groups = inputs if kind == "grouped" else 1
        outputs = inputs if keep_shape or kind == "grouped" else self.pick(4, 32, 32)
        size = 7 if kind == "strided" and inputs == 3 else self.pick(1, 2, 3, 3, 3)
        size = min(size, *self.shape[:-1]) if kind in ("valid", "uneven") else size
        kernel = self.weight(*[size] * rank, inputs // groups, outputs, scale=(size**rank * inputs / groups) ** -0.5)
        padding = {"valid": "VALID", "uneven": [(0, 2)] * rank, "transposed": [(1, 1)] * rank}.get(kind, "SAME")
        settings = [[1 + (kind == name)] * rank for name in ("strided", "transposed", "dilated")]
        space, channels_first = "XYZ"[:rank], self.pick(False, False, True)

        def layer(weights, x):
            options = (settings[0], padding, *settings[1:])
            if not channels_first:
                numbers = (f"N{space}C", f"{space}IO", f"N{space}C")
                return lax.conv_general_dilated(x, weights[kernel], *options, numbers, groups)
            moved = jnp.moveaxis(weights[kernel], (-1, -2), (0, 1))
            return jnp.moveaxis(lax.conv_general_dilated(jnp.moveaxis(x, -1, 1), moved, *options, None, groups), 1, -1)

        self.add(layer)

    def norm(self):
        mean, bias = self.per_channel(), self.per_channel()
        scale, variance = self.per_channel(scale=1), self.per_channel(centre=1.5, scale=0.2)
        place = self.weight(1, *self.shape, centre=1)
        everywhere = tuple(range(1, self.rank + 1))

        def standardized(x, axes):
            return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 0.1)

        self.add(
            self.pick(
                lambda w, x: (x - w[mean]) * (w[scale] * lax.rsqrt(w[variance])) + w[bias],
                lambda w, x: w[bias] + w[scale] * ((x + w[mean]) / jnp.sqrt(w[variance])) / 2,
                lambda w, x: (x * w[scale] + w[bias]) * w[place] + w[mean],
                lambda w, x: w[bias] - x * w[scale],
                lambda w, x: standardized(x, -1) * w[scale] + w[bias],
                lambda w, x: standardized(x, everywhere) * w[scale],
                lambda w, x: x * jax.nn.sigmoid(x.mean(everywhere, keepdims=True)),
            )
        )

    def activation(self):
        function = self.pick(jax.nn.relu, jax.nn.relu, jax.nn.relu, jax.nn.softplus, jax.nn.gelu, halved_backwards)
        self.add(lambda weights, x: function(x))

    def pooling(self):
        size, stride, padding = self.pick((2, 2, "SAME"), (3, 2, "SAME"), (3, 1, "SAME"), (2, 1, "VALID"))
        start, combine = self.pick((-np.inf, lax.max), (-np.inf, lax.max), (0.0, lax.add))
        window, strides = ((1, *[one] * self.rank, 1) for one in (size, stride))
        if min(self.shape[:-1]) >= size:
            self.add(lambda weights, x: lax.reduce_window(x, start, combine, window, strides, padding))

    def crop(self):
        edges = [(0, 0), *[(2, 1)] * self.rank, (0, 0)]
        mode = self.pick("constant", "constant", "wrap")
        self.add(lambda weights, x: jnp.pad(x, edges, mode)[:, 1:])

    def block(self):
        first = len(self.layers)
        self.convolution(keep_shape=True)
        self.norm()
        self.activation()
        inner, self.layers = self.layers[first:], self.layers[:first]

        def residual(weights, x):
            return x + chained(inner, weights, x)

        def looped(weights, x):
            return lax.scan(lambda x, _: (residual(weights, x), None), x, length=2)[0]

        def joined(weights, x):
            return jnp.concatenate([x, chained(inner, weights, x)], -1)

        self.add(self.pick(residual, residual, jax.jit(residual), jax.checkpoint(residual), looped, joined))


def chained(layers, weights, x):
    for layer in layers:
        x = layer(weights, x)
    return x


def random_network(seed):
    """A function of weights and a batch that gives three logits, its weights, and the shape of its input."""
    drawing = Drawing(seed)
    for _ in range(2):
        drawing.convolution()
        drawing.norm()
        drawing.activation()
        drawing.pick(drawing.pooling, drawing.pooling, drawing.crop, drawing.block)()
    drawing.block()
    head = drawing.weight(int(np.prod(drawing.shape)), 3, scale=np.prod(drawing.shape) ** -0.5)
    drawing.add(lambda weights, x: x.reshape(len(x), -1) @ weights[head])
    return (lambda weights, x: chained(drawing.layers, weights, x)), drawing.weights, drawing.input_shape
