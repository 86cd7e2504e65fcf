"""Every class of many images at once, with the images split over all devices.

To try four devices on a CPU, set JAX_NUM_CPU_DEVICES=4.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jtrace

CLASSES = 3


def classify(weights, batch):
    return jnp.tanh(batch.reshape(len(batch), -1) @ weights[0]) @ weights[1]


first, second, third = jax.random.split(jax.random.key(0), 3)
model = jtrace.bind(classify, [jax.random.normal(first, (768, 32)) / 28, jax.random.normal(second, (32, CLASSES))])
mesh = jax.make_mesh((jax.device_count(),), ("images",), axis_types=(AxisType.Auto,))
images = jax.device_put(
    jax.random.normal(third, (2 * mesh.size, 16, 16, 3)), NamedSharding(mesh, PartitionSpec("images"))
)

explain = functools.partial(jtrace.trace, features=4, budget=500, batch_size=32)
every_class = jax.vmap(explain, in_axes=(None, None, 0))
every_image = jax.vmap(every_class, in_axes=(None, 0, None))
specs = (PartitionSpec(), PartitionSpec("images"), PartitionSpec())
on_mesh = jax.shard_map(every_image, mesh=mesh, in_specs=specs, out_specs=PartitionSpec("images"), check_vma=False)

results = jax.jit(on_mesh)(model, images, jnp.arange(CLASSES))
print("Orders:", results.order.shape, "on", len(results.order.devices()), "devices")
