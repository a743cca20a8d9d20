"""ResNet, ViT and BERT as Flax's examples write them, at any size, and their export by jax2tf.

The ResNet has its strides where Keras's has them, so that the two do the same work.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf


class ResNet(nn.Module):
    depths: tuple = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000

    @nn.compact
    def __call__(self, x):
        def conv(x, filters, size, stride=1, padding="SAME"):
            x = nn.Conv(filters, (size, size), stride, padding, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(conv(x, self.width, 7, 2, 3)), (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                filters, stride = self.width << stage, 2 if stage and not block else 1
                y = nn.relu(conv(nn.relu(conv(x, filters, 1, stride)), filters, 3))
                x = nn.relu(
                    conv(y, 4 * filters, 1) + (x if block else conv(x, 4 * filters, 1, stride))
                )
        return nn.Dense(self.classes)(jnp.mean(x, (1, 2)))


def _mlp(x, approximate):
    return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(x), approximate))


class ViT(nn.Module):
    layers: int = 12
    heads: int = 12
    classes: int = 1000

    @nn.compact
    def __call__(self, x):
        width = 64 * self.heads
        x = nn.Conv(width, (16, 16), 16, "VALID")(x)
        x = x.reshape(x.shape[0], -1, width)
        token = self.param("token", nn.initializers.normal(), (1, 1, width))
        x = jnp.concatenate([jnp.tile(token, [x.shape[0], 1, 1]), x], 1)
        x += self.param("positions", nn.initializers.normal(), (1, *x.shape[1:]))
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x))
            x += _mlp(nn.LayerNorm()(x), True)
        return nn.Dense(self.classes)(nn.LayerNorm()(x)[:, 0])


class Bert(nn.Module):
    layers: int = 12
    heads: int = 12
    vocabulary: int = 30522

    @nn.compact
    def __call__(self, ids, mask):
        width = 64 * self.heads
        x = nn.Embed(self.vocabulary, width)(ids) + nn.Embed(512, width)(jnp.arange(ids.shape[1]))
        x, shown = nn.LayerNorm()(x), mask[:, None, None, :] > 0
        for _ in range(self.layers):
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(self.heads)(x, mask=shown))
            x = nn.LayerNorm()(x + _mlp(x, False))
        return nn.tanh(nn.Dense(width)(x[:, 0]))


def seeded(model, *examples):
    """Flax's own zeros and ones would hide a wrong bias or norm."""
    random = np.random.default_rng(0)

    def value(path, spec):
        name, shape = path[-1].key, spec.shape
        if name in ("scale", "var"):
            return random.uniform(0.6, 1.4, shape).astype("float32")
        into_heads = len(path) > 1 and path[-2].key in ("query", "key", "value")
        fan = shape[0] if into_heads else np.prod(shape[:-1])
        return random.standard_normal(shape, "float32") * np.float32(
            fan**-0.5 if name == "kernel" else 0.1
        )

    shapes = jax.eval_shape(model.init, jax.random.key(0), *examples)
    return jax.tree_util.tree_map_with_path(value, shapes)


def save(folder, function, parameters, specs, shapes, **options):
    """Export `function(parameters, *inputs)` as jax2tf's guide does. `shapes` are polymorphic."""
    held = tf.nest.map_structure(tf.Variable, parameters)
    converted = jax2tf.convert(function, polymorphic_shapes=[None, *shapes], **options)
    module = tf.Module()
    module.held = tf.nest.flatten(held)
    module.serve = tf.function(lambda *x: converted(held, *x), specs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return folder


def export(folder, name, size, specs, example):
    """Export one of `library.FLAX`, with the inputs and the output that the others there have."""
    model = {
        "flax_resnet50": ResNet(),
        "flax_vit": ViT(size.layers, size.heads),
        "flax_bert": Bert(size.layers, size.heads, size.vocabulary),
    }[name]
    save(
        folder,
        lambda *arguments: {"output": model.apply(*arguments)},
        seeded(model, *example.values()),
        [tf.TensorSpec(*spec, key) for key, spec in specs.items()],
        ["b, n" if key in ("ids", "mask") else "b, ..." for key in specs],
        with_gradient=False,
        native_serialization_platforms=("cuda", "cpu"),
    )
