"""A change to a loaded model's variable takes effect, or raises."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tftrt_ext
from tests import nets, support
from tests.savedmodel.test_tf1_models import save, tf1

ROWS = nets.normal(2, 16)


def test_a_compiled_variable_refuses_to_change_and_others_still_do(tmp_path):
    kernel, label = tf.Variable(nets.normal(16, 16)), tf.Variable(7)

    def serve(x):
        return {"y": tf.tanh(x @ kernel) * 2, "label": tf.strings.as_string(label)}

    spec = tf.TensorSpec([None, 16], name="x")
    source = support.save_function(tmp_path / "model", serve, spec, kernel=kernel, label=label)
    model = tf.saved_model.load(support.convert(source))
    np.testing.assert_array_equal(model.kernel, kernel)
    same = tf.train.Checkpoint(kernel=kernel).write(str(tmp_path / "same"))
    other = tf.train.Checkpoint(kernel=tf.Variable(-kernel)).write(str(tmp_path / "other"))
    tf.train.Checkpoint(kernel=model.kernel).read(same)
    for change in (
        lambda: model.kernel.assign(-kernel),
        lambda: model.kernel.assign_sub(kernel),
        lambda: model.kernel[0].assign(kernel[1]),
        lambda: tf1.scatter_update(model.kernel, [0], kernel[1:2]),
        lambda: tf1.scatter_nd_add(model.kernel, [[0, 0]], [1.0]),
        lambda: tf.train.Checkpoint(kernel=model.kernel).read(other),
        lambda: tf.compat.v1.train.GradientDescentOptimizer(0).apply_gradients(
            [(kernel, model.kernel)]
        ),
    ):
        with pytest.raises(tftrt_ext.StateError, match="compiled into an engine"):
            change()
    np.testing.assert_array_equal(model.kernel, kernel)
    model.label.assign(8)
    assert support.call(model, ROWS)["label"] == b"8"

    tf.saved_model.save(model, tmp_path / "again", signatures=model.signatures)
    with pytest.raises(tftrt_ext.StateError):
        tf.saved_model.load(tmp_path / "again").kernel.assign(-kernel)


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("trains", [True, False])
def test_a_tf1_graph_offers_no_compiled_variable(trains, resource, tmp_path):
    def build(seed):
        x = tf1.placeholder("float32", [None, 16], "x")
        kernel = tf1.Variable(nets.normal(16, 16, seed=seed), name="w", use_resource=resource)
        label = tf1.Variable("a", name="label", use_resource=resource)
        y = tf.identity(tf.tanh(x @ kernel) * 2, "y")
        if trains:
            tf1.train.GradientDescentOptimizer(1).minimize(y, var_list=[kernel])
        return {"x": x}, {"y": y, "label": tf.strings.join([label, "b"])}

    sources = [save(tmp_path / f"model{seed}", lambda seed=seed: build(seed)) for seed in (0, 1)]
    folders = [support.convert(source, [ROWS]) for source in sources]
    expected = [support.call(source, ROWS)["y"] for source in sources]
    models = [tf.saved_model.load(folder) for folder in folders]
    for model, folder, answer in zip(models, folders, expected, strict=True):
        assert [variable.name for variable in model.variables] == ["label:0"] * resource
        with support.counting() as counts:
            np.testing.assert_allclose(support.call(model, ROWS)["y"], answer, atol=0.01)
        counts.assert_on_engines(nodes=1)
        with tf.Graph().as_default(), tf1.Session() as session:
            tf1.saved_model.load(session, ["serve"], str(folder))
            assert [variable.name for variable in tf1.global_variables()] == ["label:0"]
            np.testing.assert_allclose(session.run("y:0", {"x:0": ROWS}), answer, atol=0.01)
            if not resource:  # It takes memory only if the old nodes read it.
                is_set = tf1.is_variable_initialized(
                    session.graph.get_tensor_by_name("tftrt/compiled/w:0")
                )
                assert session.run(is_set) == trains
    if trains and resource:
        old = models[0].prune("x:0", "y:0")(tf.constant(ROWS))
        np.testing.assert_allclose(old, expected[0], atol=0.01)
    again = support.convert(folders[0], [ROWS], destination=tmp_path / "again")
    support.assert_same_on_engines(sources[0], again, [ROWS], nodes=1)


def test_a_tf1_tensor_outside_the_signature_keeps_its_variable(tmp_path):
    def build():
        x = tf1.placeholder("float32", [None, 16], "x")
        kernel = tf1.Variable(nets.normal(16, 16), use_resource=True)
        tf.matmul(x, kernel, name="embedding")
        return {"x": x}, {"y": tf.tanh(x @ kernel) * 2}

    folder = support.convert(save(tmp_path / "model", build), [ROWS])
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.saved_model.load(session, ["serve"], str(folder))
        actual = session.run("embedding:0", {"x:0": ROWS})
    np.testing.assert_allclose(actual, ROWS @ nets.normal(16, 16), atol=0.01)


def shares_its_kernel(resource):
    """An engine and an op outside it read the kernel, and a second output is the kernel itself."""
    x = tf1.placeholder("float32", [None, 16], "x")
    kernel = tf1.Variable(nets.normal(16, 16), name="w", use_resource=resource)
    y = tf.identity(tf.tanh(x @ kernel) * 2, "y")
    tf1.train.GradientDescentOptimizer(1).minimize(y, var_list=[kernel], name="train")
    tf.group(tf.while_loop(lambda i: i < 2, lambda i: i + bump(kernel), [0]), name="loop")
    return {"x": x}, {"y": y, "text": tf.strings.as_string(kernel + x[0]), "w": tf.identity(kernel)}


def bump(variable):
    with tf.control_dependencies([variable.assign_add(tf.ones(variable.shape))]):
        return tf.constant(1)


@pytest.mark.parametrize("resource", [True, False])
def test_a_tf1_variable_that_an_engine_shares_with_other_ops_refuses_to_change(resource, tmp_path):
    source = save(tmp_path / "model", lambda: shares_its_kernel(resource))
    folder = support.convert(source, [ROWS])
    again = support.convert(folder, [ROWS], destination=tmp_path / "again")
    other = str(tmp_path / "other")
    tf.raw_ops.SaveV2(
        prefix=other,
        tensor_names=["w"],
        shape_and_slices=[""],
        tensors=[nets.normal(16, 16, seed=1)],
    )
    for converted in (folder, again):
        support.assert_same_on_engines(source, converted, [ROWS], nodes=1)
        assert not tf.saved_model.load(converted).variables
        with tf.Graph().as_default() as graph, tf1.Session() as session:
            saver = tf1.saved_model.load(session, ["serve"], str(converted)).saver_def
            w, zeros = graph.get_tensor_by_name("w:0"), tf.zeros([16, 16])
            raw = (
                tf.raw_ops.AssignVariableOp(resource=w, value=zeros)
                if resource
                else tf1.assign(w, zeros)
            )
            for change in ("train", "loop", "w/Assign", raw):
                with pytest.raises(tf.errors.InvalidArgumentError, match="compiled into an engine"):
                    session.run(change, {"x:0": ROWS})
            restore, path = saver.restore_op_name, saver.filename_tensor_name
            session.run(restore, {path: str(source / "variables" / "variables")})
            with pytest.raises(tf.errors.InvalidArgumentError, match="This checkpoint changes"):
                session.run(restore, {path: other})


@pytest.mark.slow
def test_a_shared_tf1_variable_survives_saving_again(tmp_path):
    source = save(tmp_path / "model", lambda: shares_its_kernel(resource=True))
    model = tf.saved_model.load(support.convert(source, [ROWS]))
    tf.saved_model.save(model, tmp_path / "again", signatures=model.signatures)
    program = """
import sys, numpy as np, tensorflow as tf, tftrt_ext
model = tf.saved_model.load(sys.argv[1])
np.save(sys.argv[2], model.signatures["serving_default"](x=tf.ones([2, 16]))["w"])
"""
    # This process has the variable already, under its shared name.
    subprocess.run([sys.executable, "-c", program, tmp_path / "again", tmp_path / "w"], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "w.npy"), nets.normal(16, 16))
