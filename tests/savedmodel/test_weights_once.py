"""A converted model stores each weight once, and whatever reads a variable still gets its value."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tftrt_ext
from tests import nets, support
from tests.cli.conftest import Cli
from tftrt_ext.bundle import plan_compression

pytestmark = pytest.mark.slow

ROWS, IMAGES = nets.normal(4, 256), nets.normal(2, 16, 16, 3)
RANDOM = np.random.default_rng(0)


def size(folder):
    """Plans do not count, since on a GPU they hold the weights too."""
    plans = sum(len(plan.data) for each in support.segments_of(folder) for plan in each.plans)
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) - plans


def variable(*shape):
    return tf.Variable(RANDOM.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype("float32"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """It has a second signature that is not converted, and a variable that a function writes."""
    module = tf.Module()
    module.first, module.second, module.state = (variable(256, 256) for _ in range(3))
    spec = [tf.TensorSpec([None, 256], name="x")]
    serve = tf.function(lambda x: {"y": tf.tanh(x @ module.first) @ module.second}, spec)
    other = tf.function(lambda x: {"y": x @ module.second @ module.state}, spec)
    module.clear = tf.function(lambda: module.state.assign(tf.zeros([256, 256])), [])
    source = tmp_path_factory.mktemp("once") / "model"
    tf.saved_model.save(module, source, {"serving_default": serve, "other": other})
    saved = support.convert(source, [ROWS], input_saved_model_signature_key="serving_default")
    return module, source, saved


def assert_whole(dense, folder):
    module, source, _ = dense
    loaded = tf.saved_model.load(folder)
    for name in ("first", "second", "state"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(module, name))
    support.assert_same_on_engines(source, folder, [ROWS], rtol=1e-4)
    support.assert_close(support.call(loaded, ROWS, "other"), support.call(source, ROWS, "other"))


def test_compiled_variables_leave_the_checkpoint_and_keep_their_values(dense):
    module, source, saved = dense
    assert size(saved) < 1.05 * size(source) and size(saved / "variables") < size(source) / 2.9
    assert_whole(dense, saved)
    with pytest.raises(ValueError, match="incompatible tensor"):
        tf.train.Checkpoint(first=tf.Variable(module.first)).read(f"{saved}/variables/variables")


def test_a_session_gets_them_from_the_init_op(dense):
    _, source, saved = dense
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        other = tf.compat.v1.saved_model.load(session, ["serve"], str(saved)).signature_def["other"]
        y = session.run(other.outputs["y"].name, {other.inputs["x"].name: ROWS})
    support.assert_close({"y": y}, support.call(source, ROWS, "other"))


def test_a_model_that_is_loaded_into_a_graph_gets_them_from_its_initializers(dense):
    module, _, saved = dense
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        loaded = tf.saved_model.load(saved)
        session.run(loaded.first.initializer)
        session.run(tf.compat.v1.tables_initializer())
        value = session.run(loaded.first)
    np.testing.assert_array_equal(value, module.first)


@pytest.mark.parametrize("is_saved_by_tensorflow", [False, True])
def test_it_can_be_saved_and_converted_again(dense, tmp_path, is_saved_by_tensorflow):
    _, source, saved = dense
    if is_saved_by_tensorflow:
        loaded, saved = tf.saved_model.load(saved), tmp_path / "by_tensorflow"
        tf.saved_model.save(loaded, saved, loaded.signatures)
        assert_whole(dense, saved)
    options = {"input_saved_model_signature_key": "serving_default"}
    again = support.convert(saved, [ROWS], destination=tmp_path / "again", **options)
    assert size(again) < 1.1 * size(source)
    assert_whole(dense, again)


def test_a_variable_that_is_no_longer_compiled_in_returns_to_the_checkpoint(dense, tmp_path):
    module, _, saved = dense
    with pytest.warns(tftrt_ext.TftrtWarning, match="Nothing could be converted"):
        plain = support.convert(saved, destination=tmp_path / "plain", minimum_segment_size=99)
    assert not list(plain.glob("assets/*"))
    np.testing.assert_array_equal(tf.saved_model.load(plain).first, module.first)


def test_it_can_be_verified_and_rebuilt_with_no_source(dense, tmp_path):
    copy = shutil.copytree(dense[2], tmp_path / "copy")
    np.save(tmp_path / "rows.npy", ROWS)
    Cli()("rebuild", copy, "--optimization-level", 1)
    Cli()("verify", copy, "--data", tmp_path / "rows.npy", "--signature", "serving_default")
    assert size(copy / "variables") == size(dense[2] / "variables")
    assert_whole(dense, copy)


def save_convnet(folder):
    """Its kernels get another layout in ONNX, and their batch norms are folded into them."""
    keras.utils.set_random_seed(0)
    x = images = keras.Input((16, 16, 3), name="x")
    for width in (64, 256, 256):
        norm = keras.layers.BatchNormalization()
        x = keras.layers.ReLU()(norm(keras.layers.Conv2D(width, 3, use_bias=False)(x)))
        norm.gamma.assign(RANDOM.normal(1, 0.5, width))
    model = keras.Model(images, keras.layers.GlobalAveragePooling2D()(x))
    model.export(str(folder), verbose=False)
    return model


@pytest.mark.parametrize(("precision", "limit"), [("FP16", 1e-2), ("INT8", 5e-2)])
def test_a_keras_convnet_takes_the_room_of_its_weights(tmp_path, precision, limit):
    model = save_convnet(tmp_path / "model")
    smooth = tf.image.resize(nets.normal(8, 3, 3, 3), (16, 16)).numpy()
    converter = support.converter_for(tmp_path / "model", precision_mode=precision)
    converter.build([smooth])
    converter.save(saved := tmp_path / "saved", save_gpu_specific_engines=False)

    weights = sum(np.asarray(weight).nbytes for weight in model.weights)
    assert size(tmp_path / "model") > 2 * weights
    assert size(saved) < (1.1 if precision == "FP16" else 1.4) * weights
    loaded = tf.saved_model.load(saved)
    for actual, wanted in zip(loaded.variables, model.variables, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert all(np.asarray(copy).any() for copy in loaded._all_variables if copy.shape.rank == 4)
    with support.counting() as counts:
        (actual,) = support.call(loaded, smooth).values()
    counts.assert_on_engines()
    assert support.relative_error(actual, model(smooth)) < limit


@pytest.mark.slow
def test_tensorrt_rtxs_cuda_source_is_stored_compressed(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    kernel = nets.normal(64, 64)
    source = support.save_function(
        tmp_path / "model",
        lambda x: {"y": tf.nn.softmax(tf.nn.gelu(x @ kernel) @ kernel)},
        tf.TensorSpec([None, 64]),
    )
    options = {"backend": "tensorrt-rtx", "dynamic_shape_profile_strategy": "Optimal"}
    converted = support.convert(source, [nets.normal(n, 64) for n in (2, 8)], **options)
    ((file,), (segment,)) = (converted / "assets").glob("*.tftrt"), support.segments_of(converted)
    first, second = segment.plans
    assert first.data is second.data and file.stat().st_size < len(first.data) / 3
    # The backend gets the stored bytes from C++, as an array.
    stored = np.frombuffer(plan_compression.compressed(first), np.uint8)
    assert stored.tobytes() in file.read_bytes()
    assert plan_compression.expanded(memoryview(stored)) == first.data
