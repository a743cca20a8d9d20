"""Small seeded models and inputs that many tests share."""

import numpy as np
import tensorflow as tf

from tests.support import save_function

IMAGES = tf.TensorSpec([None, None, None, 3], name="images")
ROWS = tf.TensorSpec([None, 8], name="x")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def weight(*shape, seed=0):
    return tf.Variable(normal(*shape, seed=seed) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32))


def images(batch, size, seed=0):
    return normal(batch, size, size, 3, seed=seed)


def dense(x, kernel):
    return tf.tanh(tf.matmul(x, kernel) + 0.5)


def unsupported(x):
    """An op with no lowering, which keeps the shape."""
    return tf.math.bessel_i0e(x)


def save_convnet(folder, middle=tf.identity, seed=0):
    shapes = [(3, 3, 3, 16), (3, 3, 16, 32), (32, 10)]
    weights = [weight(*shape, seed=seed) for shape in shapes]

    def serve(images):
        x = tf.nn.relu(tf.nn.conv2d(images, weights[0], 2, "SAME") + 0.1)
        x = tf.nn.relu(tf.nn.conv2d(middle(x), weights[1], 1, "SAME") + 0.1)
        return {"scores": tf.matmul(tf.reduce_mean(x, [1, 2]), weights[2])}

    return save_function(folder, serve, IMAGES, weights=weights)


def save_dense(folder, seed=0, spec=ROWS):
    kernel = weight(8, 8, seed=seed)
    return save_function(folder, lambda x: {"y": dense(x, kernel)}, spec, kernel=kernel)
