"""Here ONNX Runtime is the backend. Its plans hold the weak form, which can be made to differ."""

import dataclasses
import warnings

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.runtime.support import WEIGHTS, batches, dense, model, rows, segment
from tftrt_ext import runtime
from tftrt_ext.build import plan_building, writing
from tftrt_ext.converter import conversion_for
from tftrt_ext.core.options import Options
from tftrt_ext.core.profiles import Profile
from tftrt_ext.core.segments import GraphVariant
from tftrt_ext.errors import InputError, TftrtWarning
from tftrt_ext.evaluation import plan_check, samples
from tftrt_ext.tools import rebuilding

# Right, but for a batch of four rows.
FAULTY = """(float[n,32] x) => (float[n,16] y) {
    p = MatMul(x, w) r = Relu(p) s = Shape<end=1>(x) four = Equal(s, k) y = Where(four, p, r) }"""


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("TFTRT_EXT_BACKEND", "onnxruntime")
    monkeypatch.setattr(plan_check, "is_possible", lambda backend: True)


def built_and_checked(node, real=(), **options):
    built = plan_building.with_plans([node], Options())
    checked = plan_check.with_checked_plans(built, Options(**options), {node.name: real})
    plan_building.report_problems(checked[0], Options(**options).require_full_conversion)
    return checked


def faulty(**options):
    weak = GraphVariant(model(FAULTY, w=WEIGHTS, k=np.array([4])))
    profiles = batches(2), batches(4), batches(1, 8)
    return dense(precision="FP16", variants={"weak": weak}, profiles=profiles, **options)


@pytest.mark.parametrize("real", [[], [[rows(2)]], [[rows(4)], [rows(7)]]])
@pytest.mark.parametrize("is_shared", [False, True])
def test_only_the_plan_that_disagrees_is_refused(on_cpu, real, is_shared, monkeypatch):
    """TensorRT 10 and later build a node's profiles as one plan."""
    monkeypatch.setenv("TFTRT_EXT_SHARE_WEIGHTS", "1")
    node = faulty(shares_weights=is_shared)
    with pytest.warns(TftrtWarning, match=r"profile \[4, 32\] .*refused: its output y differs"):
        (built,) = built_and_checked(node, real)
    assert built.profiles == (batches(2), batches(1, 8))
    assert [(plan.profile, plan.index) for plan in built.plans] == [(0, 0), (1, 2 * is_shared)]
    assert [(c.profile, c.is_made_up) for c in built.records.plan_checks] == [
        (0, not real),
        (1, not real),
    ]
    with writing.loaded([built]) as loaded:
        assert runtime.run(loaded, built.name, [rows(3)])
        assert runtime.run(loaded, built.name, [rows(9)]) is None


def test_a_node_of_shapes_alone_is_checked_inside_a_graph(on_cpu, monkeypatch):
    """Run eagerly on a GPU, its first shape would reach the kernel in device memory."""
    op, was_eager = runtime.ops.tftrt_ext_trt_engine_op, []

    def watched(**arguments):
        was_eager.append(tf.executing_eagerly())
        return op(**arguments)

    monkeypatch.setattr(runtime.ops, "tftrt_ext_trt_engine_op", watched)
    filled = model("(int64[2] s) => (float[a,b] y) { y = Expand(k, s) }", k=np.float32(3))
    profile = Profile(((1, 1),), ((2, 3),), ((4, 4),))
    node = segment(filled, shape_inputs=("s",), profiles=(profile,))
    (built,) = built_and_checked(node)
    assert [check.distance for check in built.records.plan_checks] == [0]
    assert was_eager == [False]


def test_a_graph_that_magnifies_rounding_keeps_its_plan(on_cpu):
    text = "(float[n,32] x) => (float[n,32] y) { a = Mul(x, k) y = Sin(a) }"
    weak = GraphVariant(model(text, k=np.float32(1e4 + 1)))
    chaotic = segment(
        model(text, k=np.float32(1e4)),
        precision="FP16",
        variants={"weak": weak},
        profiles=(batches(4),),
    )
    (built,) = built_and_checked(chaotic)
    assert built.plans and built.records.plan_checks[0].distance > 0.01


def test_a_mask_of_floats_is_no_excuse(on_cpu):
    text = """(float[n,32] x, float[n,32] mask) => (float[n,32] y) {
        hidden = Sub(one, mask) bias = Mul(hidden, low) s = Add(x, bias) y = Softmax(s) }"""
    right, wrong = (model(text, one=np.float32(1), low=np.float32(low)) for low in (-1e9, 0))
    shapes = (4, 32), (4, 32)
    options = {"precision": "FP16", "profiles": (Profile.exact(shapes),)}
    node = segment(right, variants={"weak": GraphVariant(wrong)}, **options)
    real = [[rows(4), np.float32(rows(4) > 0)[::-1]]]
    with pytest.warns(TftrtWarning, match="refused: its output y differs"):
        (built,) = built_and_checked(node, real)
    assert not built.plans


def test_one_wrong_id_is_enough_where_rounding_changes_none(on_cpu):
    text = "(float[n,32] x) => (int64[n] y) { p = MatMul(x, w) y = ArgMax<axis=1, keepdims=0>(p) }"
    right, wrong = model(text, w=WEIGHTS), GraphVariant(model(text, w=WEIGHTS[:, ::-1]))
    for weak, plans in ((GraphVariant(right), 1), (wrong, 0)):
        ids = segment(right, precision="FP16", variants={"weak": weak}, profiles=(batches(2),))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TftrtWarning)
            (built,) = built_and_checked(ids)
        assert (len(built.plans), len(caught)) == (plans, 1 - plans)


def test_a_real_request_is_repeated_to_fill_a_profile_that_none_reached():
    (x,) = samples.for_profile(dense(), batches(5), [[rows(2)]])
    np.testing.assert_array_equal(x, rows(2)[[0, 1, 0, 1, 0]])


def checks_of(folder):
    (engine,) = rebuilding.stored_report(folder)["engines"]
    return [plan["check"] for profile in engine["profiles"] for plan in profile["plans"]]


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_build_and_rebuild_check_every_plan(where, request, convnet, tmp_path):
    if where == "cpu":
        request.getfixturevalue("on_cpu")
    data = [nets.images(2, 16), nets.images(6, 24)]
    options = {"precision_mode": "INT8", "dynamic_shape_profile_strategy": "Optimal"}
    saved = support.convert(convnet, data, destination=tmp_path / "model", **options)
    assert [check["made_up"] for check in checks_of(saved)] == [False] * 2
    assert max(check["distance"] for check in checks_of(saved)) < 1e-3
    rebuilding.rebuild(saved)
    assert [check["made_up"] for check in checks_of(saved)] == [True] * 2


def test_the_strict_mode_does_not_fail_a_check_that_cannot_run(on_cpu, monkeypatch):
    monkeypatch.setenv("TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION", "false")
    (built,) = plan_building.with_plans([dense(profiles=(batches(2),))], Options())
    monkeypatch.setattr(samples, "for_profile", lambda *_: [rows(3)])
    with pytest.warns(TftrtWarning, match="is unchecked, since it did not run"):
        plan_check.checked(built)


def test_a_refusal_fails_a_full_conversion(on_cpu):
    wrong = dataclasses.replace(faulty(), profiles=(batches(4),))
    with pytest.raises(InputError, match="was refused"):
        built_and_checked(wrong, require_full_conversion=True)


def test_a_refused_plan_is_repaired_with_the_node_that_needs_fp32(on_cpu):
    """Its graph stands for a builder that goes wrong for four rows, unless `r` is in FP32."""

    def remake(imprecise):
        size = np.array([-1 if "node_r" in imprecise else 4])
        return {"weak": GraphVariant(model(FAULTY, w=WEIGHTS, k=size), tuple(imprecise))}

    node = dataclasses.replace(faulty(overflow_guard=False), remake=remake)
    with pytest.warns(TftrtWarning, match=r"\[4, 32\] failed .* 1 more node.* such as node_r"):
        (built,) = built_and_checked(node)
    assert built.profiles == node.profiles and built.variants["weak"].float32_nodes == ("node_r",)
    assert [plan.profile for plan in built.plans if plan.checked_on] == [0, 1, 2]
    assert not built.records.build_errors and built.options.allow_build_at_runtime
    with writing.loaded([built]) as loaded:
        (y,) = runtime.run(loaded, built.name, [rows(4)])
    assert support.relative_error(y, np.maximum(rows(4) @ WEIGHTS, 0)) < 0.005


def test_a_fault_that_fp32_does_not_cure_loses_its_profile(on_cpu):
    node = faulty(overflow_guard=False)
    with pytest.warns(TftrtWarning, match="refused"):
        (built,) = built_and_checked(dataclasses.replace(node, remake=lambda **_: node.variants))
    assert built.profiles == (batches(2), batches(1, 8))


def test_a_conversion_can_make_its_variants_again_with_a_node_in_fp32(convnet):
    conversion = conversion_for(convnet, precision_mode="FP16")
    conversion.convert()
    (node,) = conversion.finished().partitioned.segments
    name = next(x.name for x in node.variants["weak"].model.graph if x.op_type == "Conv")
    assert name not in node.variants["weak"].float32_nodes
    assert name in node.remake(imprecise=[name])["weak"].float32_nodes
