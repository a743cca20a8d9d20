"""A few blocks of the long runs, which `python -m tests.random_graphs` makes."""

import pytest

from tests.random_graphs import running
from tests.random_graphs.graphs import Graph
from tftrt_ext.lowering import fusion

pytestmark = pytest.mark.slow


def run(seeds, **options):
    return running.run([Graph(seed) for seed in seeds], running.Results(), **options)


def block(number, backend=None):
    seeds = range(number * running.BLOCK, (number + 1) * running.BLOCK)
    return run(seeds, **running.options_of(number, backend))


@pytest.fixture
def on_the_cpu():
    if running.has_gpu():
        pytest.skip("the answers to odd requests are those of TensorFlow's CPU kernels")


def test_a_seed_gives_one_graph():
    assert str(Graph(7)) == str(Graph(7)) != str(Graph(14))


@pytest.mark.parametrize("number", range(8))
def test_engines_and_the_fallback_answer_as_tensorflow_does(number, on_the_cpu):
    results = block(number)
    assert not results.faults, "\n".join(results.faults)
    assert results.counts["engine runs"] > 20 and results.counts["forced fallbacks"] > 8


def test_masks_of_any_value_with_no_build_data(on_the_cpu):
    """One adds -1e4 before it selects, and the other doubles the lowest float."""
    results = run([2489, 2881], precision_mode="FP16", only_values=True)
    assert not results.faults and results.counts["engine runs"] >= 10


def test_keys_that_beat_their_mask_and_terms_that_cancel_across_a_cut(on_the_cpu):
    results = run([1740, 2805], precision_mode="FP16", only_values=True, minimum_segment_size=1)
    assert not results.faults and results.counts["engine runs"] >= 10


@pytest.mark.parametrize("number", [303, 310])
def test_tensorrt_rtx_builds_every_plan(number, on_the_cpu):
    pytest.importorskip("tensorrt_rtx")
    results = block(number, "tensorrt-rtx")
    assert not results.faults, "\n".join(results.faults)
    assert results.counts["plans"] > 5


def test_a_near_miss_that_is_taken_for_a_gelu_is_noticed(monkeypatch, on_the_cpu):
    monkeypatch.setattr(fusion, "_has", lambda terms, **want: set(terms or ()) == set(want))
    results = run([117, 124, 159], minimum_segment_size=1)
    assert any("differ" in fault and "gelu" in fault for fault in results.faults)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "seeds"), [("FP32", [1, 2, 3, 6]), ("FP16", [4, 5, 10, 11])])
def test_tensorrt_answers_as_tensorflow_does(precision, seeds):
    options = {"builds": True, "allow_build_at_runtime": False, "precision_mode": precision}
    results = run(seeds, **options)
    assert not results.faults, "\n".join(results.faults)
    assert results.counts["runs on TensorRT"] > 3, results.counts
