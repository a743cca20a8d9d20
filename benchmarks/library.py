"""Models as their libraries write them, with seeded weights, so that they build offline.

`hf_` is Hugging Face's transformers, `hub_` is keras-hub, and the rest is Keras 3 or tf-keras.
Libraries are imported when a model is built, so that making requests needs only NumPy.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]

_HEAD = 64
"""The size of a head at every width, since TensorRT fuses attention only for some sizes."""
_MELS = 80
_HOP = 27
"""This many samples for each frame give wav2vec2 about five seconds of sound."""
_FIELDS = 26


@dataclass(frozen=True)
class Size:
    """The defaults are those of BERT-base and ViT-B/16. A convolutional model has only a side."""

    layers: int = 12
    heads: int = 12
    vocabulary: int = 30522
    side: int = 224
    frames: int = 3000
    steps: int = 100

    @property
    def width(self) -> int:
        return _HEAD * self.heads


FULL = Size()
TINY = Size(layers=1, heads=2, vocabulary=300, side=48, frames=40, steps=5)


@dataclass(frozen=True)
class Network:
    model: Any
    specs: dict[str, tuple[tuple[int | None, ...], str]]
    forward: Callable[[Any, dict], tuple[Any, Any]]
    """Gives the last hidden states, and one vector for each example."""
    needs_autograph: bool = False

    def function(self, *, states: bool = False) -> Any:
        """A concrete function with the one FP32 result `output`: the vectors, or the states."""
        import tensorflow as tf

        @tf.function(autograph=self.needs_autograph)
        def serve(**inputs):
            return {"output": tf.cast(self.forward(self.model, inputs)[not states], tf.float32)}

        specs = {name: tf.TensorSpec(*spec, name) for name, spec in self.specs.items()}
        return serve.get_concrete_function(**specs)

    def save(self, path: str | Path, *, states: bool = False) -> None:
        import tensorflow as tf

        module = tf.Module()
        module.serve = self.function(states=states)
        # Keras 3 wraps TensorFlow's variables.
        module.held = [v if isinstance(v, tf.Variable) else v.value for v in self.model.variables]
        tf.saved_model.save(module, str(path), signatures=module.serve)


def build(name: str, size: Size = FULL, *, half: bool = False) -> Network:
    """One of NAMES. With `half`, the same weights under the policy `mixed_float16`."""
    import tensorflow as tf

    keras = importlib.import_module("tf_keras" if name.startswith(("hf_", "tf_keras")) else "keras")
    _, make, forward = _MODELS[name]
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16" if half else "float32")
    try:
        with tf.device("CPU:0"):  # A GPU would draw other numbers.
            model = make(size)
            if name.startswith("hf_"):
                model.build_in_name_scope()
            if name != "hub_vit":  # Its biases start at 1e-6, which FP16 can barely hold.
                _move_biases(model)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    return Network(model, specs(name, size), forward, needs_autograph=name == "hf_deberta")


def specs(name: str, size: Size = FULL) -> dict[str, tuple[tuple[int | None, ...], str]]:
    """Each input's shape and type. The batch is free, and so is every length of text."""
    text = (None, None), "int32"
    known = {
        "images": ((None, size.side, size.side, 3), "float32"),
        "audio": ((None, _MELS, size.frames), "float32"),
        "samples": ((None, size.frames * _HOP), "float32"),
        "series": ((None, None, 64), "float32"),
        "fields": ((None, _FIELDS), "int64"),
        "numbers": ((None, 13), "float32"),
    }
    return {key: known.get(key, text) for key in _MODELS[FLAX.get(name, name)][0]}


def request(name: str, size: Size, count: int, length: int = 0, *, seed: int = 0) -> Batch:
    """`count` random examples. Each text fills from half of `length` to all of it.

    A prompt fills a ninth, and the generator the rest.
    """
    random, batch = np.random.default_rng([seed, count, length]), {}
    for key, (shape, dtype) in specs(name, size).items():
        if dtype == "float32":
            batch[key] = random.standard_normal(
                (count, *(n or size.steps for n in shape[1:])), dtype
            )
        elif key == "fields":
            batch[key] = random.integers(0, size.vocabulary, (count, _FIELDS), dtype)
        elif name == GENERATOR and key == "mask":
            batch[key] = np.tile(np.arange(length) < max(length // 9, 2), (count, 1)).astype(dtype)
        elif key == "mask":
            filled = random.integers((length + 1) // 2, length + 1, (count, 1))
            batch[key] = (np.arange(length) < filled).astype(dtype)
        else:
            # Cross attention is not square, and the lowest ids are special tokens.
            tokens = length // 2 + 1 if key == "decoder_ids" else length
            batch[key] = random.integers(3, size.vocabulary, (count, tokens), dtype)
    return batch


def randomize(model: Any, seed: int = 0) -> None:
    """Give every weight a seeded value. Keras's zeros and ones would hide a wrong bias or norm,
    and its kernels let the signal die out in a deep network."""
    random = np.random.default_rng(seed)
    for weight in model.weights:
        shape, name = tuple(weight.shape), weight.name
        noise = random.standard_normal(shape, "float32")
        if name in ("gamma", "scale", "moving_variance") or "layer_scale" in weight.path:
            value = random.uniform(0.6, 1.4, shape)
        elif "depthwise" in name or ("kernel" in name and shape[-1] == 1 and len(shape) == 4):
            value = noise * np.prod(shape[:-2]) ** -0.5
        elif "kernel" in name:
            into_heads = len(shape) == 3 and weight.path.split("/")[-2] in ("query", "key", "value")
            value = noise * (shape[0] if into_heads else np.prod(shape[:-1])) ** -0.5
        else:
            value = noise * (0.5 if "embedding" in name else 0.1)
        weight.assign(np.asarray(value, weight.dtype))


def _move_biases(model: Any) -> None:
    """Trained biases are not zero, and adding zero costs nothing once it is folded."""
    random = np.random.default_rng(1)
    for variable in model.variables:
        if variable.name.split("/")[-1].split(":")[0] in ("bias", "beta"):
            noise = random.normal(0, 0.02, tuple(variable.shape)).astype("float32")
            variable.assign(variable.numpy() + noise)


def _normal(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(2).standard_normal(shape, "float32")


def _hf(family: str, model: str, size: Size, **settings: Any) -> Any:
    """From the family's own modules, which need no PyTorch and no check of what is installed."""
    module = "deberta_v2" if family == "DebertaV2" else family.lower()
    configs = importlib.import_module(f"transformers.models.{module}.configuration_{module}")
    models = importlib.import_module(f"transformers.models.{module}.modeling_tf_{module}")
    config = getattr(configs, f"{family}Config")(vocab_size=size.vocabulary, **settings)
    return getattr(models, model)(config)


def _hf_usual(family: str, size: Size, **settings: Any) -> Any:
    return _hf(
        family,
        f"TF{family}Model",
        size,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        hidden_size=size.width,
        # The usual 0.02 at the usual width. It would leave a narrow model's attention uniform.
        initializer_range=0.02 * (FULL.width / size.width) ** 0.5,
        **settings,
    )


def _hf_encoder(family: str, **settings: Any) -> Callable[[Size], Any]:
    return lambda size: _hf_usual(family, size, intermediate_size=4 * size.width, **settings)


def minilm_sizes(size: Size) -> dict[str, int]:
    """Half as deep and as wide as BERT, with as many heads."""
    sizes = {"num_hidden_layers": -(-size.layers // 2), "hidden_size": size.width // 2}
    return sizes | {"num_attention_heads": size.heads, "intermediate_size": 2 * size.width}


def _hf_minilm(size: Size) -> Any:
    return _hf("Bert", "TFBertModel", size, **minilm_sizes(size))


DEBERTA = {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
}
_hf_deberta = _hf_encoder("DebertaV2", **DEBERTA)


def _hf_distilbert(size: Size) -> Any:
    return _hf_usual("DistilBert", size, hidden_dim=4 * size.width)


def _hf_gpt2(size: Size) -> Any:
    return _hf_usual("GPT2", size, use_cache=False)


def _hf_vit(size: Size) -> Any:
    return _hf_usual("ViT", size, intermediate_size=4 * size.width, image_size=size.side)


def _hf_t5(size: Size) -> Any:
    settings = {"d_model": size.width, "d_kv": _HEAD, "d_ff": 4 * size.width, "use_cache": False}
    model = _hf("T5", "TFT5Model", size, num_layers=size.layers, num_heads=size.heads, **settings)
    # Its own makes every token nearly the same vector.
    model.shared.embeddings_initializer = lambda shape, dtype: _normal(shape)
    return model


def _hf_whisper(size: Size) -> Any:
    each = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": 4 * size.width}
    settings = {f"{part}_{key}": each[key] for part in ("encoder", "decoder") for key in each}
    settings |= {"num_mel_bins": _MELS, "max_source_positions": size.frames // 2}
    settings |= {"d_model": size.width, "pad_token_id": 0, "use_cache": False}
    return _hf("Whisper", "TFWhisperModel", size, **settings)


def _hub(backbone: str, size: Size, **settings: Any) -> Any:
    import keras_hub

    return getattr(keras_hub.models, backbone)(
        num_layers=size.layers, hidden_dim=size.width, **settings
    )


def _hub_text(backbone: str) -> Callable[[Size], Any]:
    return lambda size: _hub(backbone, size, num_heads=size.heads, **_hub_words(size))


def _hub_words(size: Size) -> dict[str, int]:
    return {"vocabulary_size": size.vocabulary, "intermediate_dim": 4 * size.width}


def _hub_llama(size: Size) -> Any:
    """Twice as wide where that is needed to have more than one group of heads."""
    size = Size(size.layers, max(size.heads, 4), size.vocabulary)
    heads = {"num_query_heads": size.heads, "num_key_value_heads": size.heads // 2}
    return _hub("LlamaBackbone", size, **heads, **_hub_words(size))


def _hub_vit(size: Size) -> Any:
    image = {"image_shape": (size.side, size.side, 3), "patch_size": 16}
    return _hub("ViTBackbone", size, num_heads=size.heads, mlp_dim=4 * size.width, **image)


def _application(architecture: str) -> Callable[[Size], Any]:
    def make(size: Size) -> Any:
        import keras

        model = getattr(keras.applications, architecture)(
            input_shape=(size.side, size.side, 3), weights=None, classifier_activation=None
        )
        randomize(model)
        for layer in model.layers:
            if isinstance(
                layer, keras.layers.DepthwiseConv2D
            ):  # Or the input fades from the answer.
                layer.kernel.assign(1.5 * layer.kernel)
        return model

    return make


def _detector(size: Size) -> Any:
    """A single-shot detector on MobileNetV2: for each anchor, a box and 20 class scores."""
    import keras

    images = keras.Input((size.side, size.side, 3))
    features = keras.applications.MobileNetV2(input_tensor=images, weights=None, include_top=False)
    head = keras.layers.Conv2D(6 * (4 + 20), 3, padding="same", activation="sigmoid")
    anchors = keras.layers.Reshape((-1, 4 + 20))(head(features.output))
    randomize(model := keras.Model(images, anchors))
    return model


def _generator(size: Size) -> Any:
    import keras_hub

    backbone = _hub_text("GPT2Backbone")(size)
    # With its own small positions, it would repeat the last token for ever.
    positions = backbone.position_embedding.position_embeddings
    positions.assign(_normal(tuple(positions.shape)) / 10)
    model = keras_hub.models.GPT2CausalLM(backbone)
    model.compile(sampler="greedy")
    return model


def _lstm(package: str) -> Callable[[Size], Any]:
    def make(size: Size) -> Any:
        keras, units = importlib.import_module(package), min(size.width, 256)
        # The model in half precision is for XLA, which cannot compile cuDNN's op.
        is_half = keras.mixed_precision.global_policy().name != "float32"
        settings = {"use_cudnn": False} if is_half and package == "keras" else {}
        layers = [keras.layers.LSTM(units, return_sequences=x, **settings) for x in (True, False)]
        return keras.Sequential([keras.Input((None, 64)), *layers, keras.layers.Dense(16)])

    return make


def _ranker(size: Size) -> Any:
    """An embedding for each field, three layers that cross the features, and a dense tower."""
    import keras

    layers = keras.layers
    fields, numbers = keras.Input((_FIELDS,), dtype="int64"), keras.Input((13,))
    parts = [layers.Embedding(size.vocabulary, 32)(fields[:, i]) for i in range(_FIELDS)]
    x = first = layers.Concatenate()([*parts, numbers])
    for _ in range(3):
        x = first * layers.Dense(x.shape[-1])(x) + x
    for width in (1024, 512, 256):
        x = layers.Dense(width, "relu")(x)
    return keras.Model([fields, numbers], layers.Dense(8)(x))


def _averaged(states: Any) -> tuple[Any, Any]:
    """Every position counts, so that both a causal mask and a padding mask change the vector."""
    import tensorflow as tf

    return states, tf.reduce_mean(tf.cast(states, tf.float32), 1)


def _first(states: Any) -> tuple[Any, Any]:
    return states, states[:, 0]


def _run_hf(model: Any, x: dict) -> Any:
    return model(input_ids=x["ids"], attention_mask=x["mask"])


def _run_pooled(model: Any, x: dict) -> tuple[Any, Any]:
    """The mean over the real tokens, as sentence encoders take it."""
    import tensorflow as tf

    states = _run_hf(model, x)[0]
    shown = tf.cast(x["mask"], states.dtype)[..., None]
    return states, tf.reduce_sum(states * shown, 1) / tf.reduce_sum(shown, 1)


def anchor_cells(count: int) -> np.ndarray:
    """Each anchor's row and column. Boxes at one place would leave fewer than 100 detections, and
    rounding would decide how many."""
    cells = np.arange(count) // 6
    return np.stack(np.divmod(cells, round((count / 6) ** 0.5)), -1).astype("float32")


def _run_detector(model: Any, x: dict) -> tuple[Any, Any]:
    """Gives the scores of 100 detections. Unlike their boxes, they survive a swap of near ties."""
    import tensorflow as tf

    anchors = tf.cast(model(x["images"], training=False), tf.float32)
    corners = anchors[:, :, None, :2] + anchor_cells(anchors.shape[1])[:, None]
    boxes = tf.concat([corners, corners + anchors[:, :, None, 2:4]], -1)
    return (tf.image.combined_non_max_suppression(boxes, anchors[..., 4:], 100, 100)[1],) * 2


def _run_t5(model: Any, x: dict) -> tuple[Any, Any]:
    inputs = {"attention_mask": x["mask"], "decoder_input_ids": x["decoder_ids"]}
    return _averaged(model(input_ids=x["ids"], **inputs)[0])


def _run_whisper(model: Any, x: dict) -> tuple[Any, Any]:
    inputs = {"decoder_input_ids": x["ids"], "decoder_attention_mask": x["mask"]}
    return _averaged(model(input_features=x["audio"], **inputs)[0])


def _run_hf_vit(model: Any, x: dict) -> tuple[Any, Any]:
    import tensorflow as tf

    return model(pixel_values=tf.transpose(x["images"], (0, 3, 1, 2)))[:2]


def _run_hub_bert(model: Any, x: dict) -> tuple[Any, Any]:
    found = model({"token_ids": x["ids"], "padding_mask": x["mask"], "segment_ids": 0 * x["ids"]})
    return found["sequence_output"], found["pooled_output"]


def _run_hub_decoder(model: Any, x: dict) -> tuple[Any, Any]:
    return _averaged(model({"token_ids": x["ids"], "padding_mask": x["mask"]}))


def _run_application(model: Any, x: dict) -> tuple[Any, Any]:
    return (model(x["images"], training=False),) * 2


def _run_series(model: Any, x: dict) -> tuple[Any, Any]:
    return (model(x["series"], training=False),) * 2


def _run_ranker(model: Any, x: dict) -> tuple[Any, Any]:
    return (model([x["fields"], x["numbers"]]),) * 2


def _run_generator(model: Any, x: dict) -> tuple[Any, Any]:
    # Every step looks for the end of the text, as in real use. This token never comes.
    end = model.backbone.vocabulary_size
    found = model.generate_step({"token_ids": x["ids"], "padding_mask": x["mask"] > 0}, (end,))
    return (found["token_ids"],) * 2


GENERATOR = "generate"
"""keras-hub's GPT-2, which answers with its greedy tokens."""
_TEXT, _IMAGES = ("ids", "mask"), ("images",)
_MODELS = {
    "hf_bert": (_TEXT, _hf_encoder("Bert"), lambda m, x: _run_hf(m, x)[:2]),
    "hf_roberta": (_TEXT, _hf_encoder("Roberta"), lambda m, x: _run_hf(m, x)[:2]),
    "hf_minilm": (_TEXT, _hf_minilm, _run_pooled),
    "hf_albert": (_TEXT, _hf_encoder("Albert"), lambda m, x: _first(_run_hf(m, x)[0])),
    "hf_mpnet": (_TEXT, _hf_encoder("MPNet"), _run_pooled),
    "hf_deberta": (_TEXT, _hf_deberta, lambda m, x: _first(_run_hf(m, x)[0])),
    "hf_distilbert": (_TEXT, _hf_distilbert, lambda m, x: _first(_run_hf(m, x)[0])),
    "hf_gpt2": (_TEXT, _hf_gpt2, lambda m, x: _averaged(_run_hf(m, x)[0])),
    "hf_t5": ((*_TEXT, "decoder_ids"), _hf_t5, _run_t5),
    "hf_whisper": (("audio", *_TEXT), _hf_whisper, _run_whisper),
    "hf_wav2vec2": (
        ("samples",),
        _hf_encoder("Wav2Vec2", apply_spec_augment=False),
        lambda m, x: _averaged(m(x["samples"])[0]),
    ),
    "hf_vit": (_IMAGES, _hf_vit, _run_hf_vit),
    "hub_bert": (_TEXT, _hub_text("BertBackbone"), _run_hub_bert),
    "hub_gpt2": (_TEXT, _hub_text("GPT2Backbone"), _run_hub_decoder),
    "hub_llama": (_TEXT, _hub_llama, _run_hub_decoder),
    "hub_vit": (_IMAGES, _hub_vit, lambda m, x: _first(m(x["images"]))),
    "resnet50": (_IMAGES, _application("ResNet50"), _run_application),
    "mobilenet_v2": (_IMAGES, _application("MobileNetV2"), _run_application),
    "convnext": (_IMAGES, _application("ConvNeXtTiny"), _run_application),
    "efficientnet": (_IMAGES, _application("EfficientNetV2B0"), _run_application),
    "detector": (_IMAGES, _detector, _run_detector),
    "lstm": (("series",), _lstm("keras"), _run_series),
    "tf_keras_lstm": (("series",), _lstm("tf_keras"), _run_series),
    "ranker": (("fields", "numbers"), _ranker, _run_ranker),
    GENERATOR: (_TEXT, _generator, _run_generator),
}
NAMES = tuple(_MODELS)
FLAX = {"flax_resnet50": "resnet50", "flax_vit": "hub_vit", "flax_bert": "hf_bert"}
"""flax_models.py exports these. Each takes the requests of its twin."""
ENCODERS = (
    *("hf_bert", "hf_roberta", "hf_minilm", "hf_albert", "hf_mpnet", "hf_deberta"),
    *("hf_distilbert", "hub_bert"),
)
"""Their vectors do not depend on a text's padding."""
