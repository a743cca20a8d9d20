"""Train a digit classifier, convert it to INT8 over several image sizes, and compare accuracy.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository).
"""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # With no GPU, TensorFlow logs a harmless error.

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tftrt_ext

CALIBRATION_SIZES = (12, 16, 20)
UNSEEN_SIZE = 14
EPOCHS = 8


def resized(images, size):
    return tf.image.resize(images, (size, size)).numpy()


def train(images, labels):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((None, None, 1), name="images"),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            keras.layers.GlobalMaxPooling2D(),
            keras.layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # The sizes alternate from batch to batch, so that the model does not favour the last one.
    batches = [
        (resized(images[start : start + 32], size), labels[start : start + 32])
        for start in range(0, len(images), 32)
        for size in CALIBRATION_SIZES
    ] * EPOCHS
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, len(batches))), loss
    )
    for batch in batches:
        model.train_on_batch(*batch)
    return model


def accuracy(model, images, labels):
    batches = np.array_split(images, 9)
    scores = np.concatenate([model.serve(batch) for batch in batches])
    return np.mean(scores.argmax(1) == labels)


def main(folder):
    digits = load_digits()
    pixels = np.float32(digits.images[..., None] / 16)
    seen, unseen, seen_labels, labels = train_test_split(pixels, digits.target, random_state=0)
    train(seen, seen_labels).export(str(folder / "digits"), verbose=False)

    def batches():
        for size in CALIBRATION_SIZES:
            yield resized(seen[:128], size)
            yield resized(seen[128:129], size)

    converter = tftrt_ext.TrtGraphConverterV2(
        folder / "digits", precision_mode="INT8", use_dynamic_shape=True
    )
    converter.convert()
    converter.build(calibration_input_fn=batches)
    converter.save(folder / "digits_int8")
    converter.summary(line_length=100)

    before, after = (tf.saved_model.load(folder / name) for name in ("digits", "digits_int8"))
    for size in sorted((*CALIBRATION_SIZES, UNSEEN_SIZE)):
        original, int8 = (accuracy(m, resized(unseen, size), labels) for m in (before, after))
        print(f"{size}x{size}: accuracy {original:.1%} before, {int8:.1%} in INT8")
    for node in tftrt_ext.stats():
        print(f"{node.engine_runs} engine runs, {node.fallback_runs} fallbacks, on {node.backend}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
