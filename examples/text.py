"""Convert a text classifier that takes strings of any length, with its vocabulary inside.

Splitting and lookup stay in TensorFlow, and the rest becomes one engine node. The Traffic strategy
gives it an engine for each range of lengths that the requests bring. The weights are random, since
the point is that the answers do not change.
"""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # With no GPU, TensorFlow logs a harmless error.

import numpy as np
import tensorflow as tf

import tftrt_ext

WORDS = ["the", "film", "plot", "cast", "was", "not", "very", "good", "bad", "slow", "and", "but"]
PADDING, UNKNOWN = 0, 1


class Classifier(tf.Module):
    def __init__(self, width=32):
        ids = tf.range(2, 2 + len(WORDS))
        self.table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(WORDS, ids), UNKNOWN
        )
        self.vectors, self.query, self.key, self.value, self.head = (
            tf.Variable(tf.random.normal(shape, stddev=0.3))
            for shape in [(2 + len(WORDS), width), *[(width, width)] * 3, (width, 2)]
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(self, text):
        words = tf.strings.split(tf.strings.lower(text))
        ids = words.with_values(self.table.lookup(words.values)).to_tensor(PADDING)
        mask = tf.cast(ids != PADDING, tf.float32)
        x = tf.gather(self.vectors, ids)
        scores = tf.matmul(x @ self.query, x @ self.key, transpose_b=True)
        x += tf.nn.softmax(scores - 1e4 * (1 - mask[:, None, :])) @ (x @ self.value)
        mean = tf.reduce_sum(x * mask[..., None], 1) / tf.reduce_sum(mask, 1, keepdims=True)
        return {"scores": tf.nn.softmax(mean @ self.head)}


def sentences(count, length):
    return np.array([" ".join(np.random.choice(WORDS, length)) for _ in range(count)])


def requests():
    """A sample of the traffic: mostly short texts, and a few long ones."""
    for length in [1, *[8] * 10, 12, 16, 60, *[100] * 3, 128]:
        yield {"text": sentences(1, length)}
        yield {"text": sentences(8, length)}


def main(folder):
    np.random.seed(0)
    tf.random.set_seed(0)
    model = Classifier()
    tf.saved_model.save(model, folder / "text", signatures=model.serve)

    converter = tftrt_ext.TrtGraphConverterV2(
        folder / "text",
        precision_mode="FP16",
        dynamic_shape_profile_strategy="Traffic",
        max_profiles=2,
    )
    converter.convert()
    converter.build(requests)
    converter.save(folder / "text_fp16")
    converter.summary(line_length=100, detailed=False)

    converted = tf.saved_model.load(folder / "text_fp16")
    for length in (5, 40, 111):
        text = [*sentences(2, length), "Unheard of"]
        difference = np.abs(converted.serve(text)["scores"] - model.serve(text)["scores"]).max()
        print(f"{length} words: the scores differ by at most {difference:.1e}")
    for node in tftrt_ext.stats():
        print(f"{node.engine_runs} engine runs, {node.fallback_runs} fallbacks, on {node.backend}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
