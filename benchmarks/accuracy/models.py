"""Download pretrained models through keras-hub and export them as SavedModels of one output."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

IMAGE_MODELS = {
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "vit": "google/vit-base-patch16-224",
}
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY_LENGTH = 48
NAMES = (*IMAGE_MODELS, "distilbert", "minilm")


def exported(name: str, folder: Path) -> Path:
    """The model's SavedModel under `folder`, exported on first use."""
    path = folder / name
    if not (path / "saved_model.pb").exists():
        make = {"distilbert": _text_model, "minilm": _embedding_model}.get(name)
        model, signature = make() if make else _image_model(name)
        partial = path.with_suffix(".partial")
        model.export(str(partial), input_signature=signature, verbose=False)
        partial.rename(path)
    return path


def _image_model(name: str):
    import keras
    import keras_hub
    import tensorflow as tf

    classifier = keras_hub.models.ImageClassifier.from_preset(
        f"hf://{IMAGE_MODELS[name]}", preprocessor=None
    )
    size = 224 if name == "vit" else None
    model = keras.Model(classifier.input, classifier.output)
    return model, [tf.TensorSpec((None, size, size, 3), tf.float32, "images")]


def _text_model():
    import keras
    import keras_hub
    import tensorflow as tf
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    # keras-hub converts only the backbone of this checkpoint, so the head is loaded here.
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{TEXT_MODEL}")
    weights = load_file(hf_hub_download(TEXT_MODEL, "model.safetensors"))
    x = backbone.output[:, 0, :]
    for name, activation in (("pre_classifier", "relu"), ("classifier", None)):
        kernel, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        dense = keras.layers.Dense(len(bias), activation=activation, name=name)
        x = dense(x)
        dense.set_weights([kernel.T, bias])
    specs = {key: tf.TensorSpec((None, None), tf.int32, key) for key in backbone.input}
    return keras.Model(backbone.input, x), [specs]


def _embedding_model():
    """The mean of the tokens' vectors, at unit length, as sentence-transformers computes it."""
    import keras
    import keras_hub
    import tensorflow as tf
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    folder = snapshot_download(EMBEDDING_MODEL, allow_patterns=files)

    class Embedder(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone = keras_hub.models.Backbone.from_preset(folder)

        def call(self, ids):
            inputs = {"token_ids": ids, "padding_mask": ids != 0, "segment_ids": ids * 0}
            tokens = self.backbone(inputs)["sequence_output"]
            mask = tf.cast(ids != 0, tf.float32)[..., None]
            return tf.math.l2_normalize(tf.reduce_sum(tokens * mask, 1), -1)

    model = Embedder()
    model(np.ones((1, QUERY_LENGTH), np.int32))
    return model, [tf.TensorSpec((None, QUERY_LENGTH), tf.int32, "ids")]


if __name__ == "__main__":
    for model_name in sys.argv[2:]:
        print(exported(model_name, Path(sys.argv[1])))
