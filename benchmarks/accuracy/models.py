"""Download pretrained models through keras-hub and export them as SavedModels that give logits."""

from __future__ import annotations

import sys
from pathlib import Path

IMAGE_MODELS = {
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "vit": "google/vit-base-patch16-224",
}
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NAMES = (*IMAGE_MODELS, "distilbert")


def exported(name: str, folder: Path) -> Path:
    """The model's SavedModel under `folder`, exported on first use."""
    path = folder / name
    if not (path / "saved_model.pb").exists():
        model, signature = _image_model(name) if name in IMAGE_MODELS else _text_model()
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


if __name__ == "__main__":
    for model_name in sys.argv[2:]:
        print(exported(model_name, Path(sys.argv[1])))
