"""With no GPU, every contender still runs, and only the clock is set."""

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.cli.conftest import Cli
from tftrt_ext import InputError, StateError, TftrtWarning, report
from tftrt_ext.autotune import race
from tftrt_ext.calibration.state import Calibration
from tftrt_ext.evaluation import comparison, timing
from tftrt_ext.savedmodel.io import locate

pytestmark = pytest.mark.slow

BATCHES = [nets.images(2, 16, seed) for seed in range(4)]


@pytest.fixture
def clock(monkeypatch):
    """Takes the times of each node's contenders: its engines, then XLA, then TensorFlow."""
    verdicts = []

    def timed(contenders):
        *others, (expected,) = (tf.nest.flatten(contender()) for contender in contenders)
        assert all(support.cosine_distance(actual, expected) < 0.01 for (actual,) in others)
        assert len(contenders) == len(verdicts[0])
        return verdicts.pop(0)

    monkeypatch.setattr(race, "obstacle", lambda backend: None)
    monkeypatch.setattr(timing, "median_milliseconds", timed)
    return lambda *nodes: verdicts.extend(map(list, nodes))


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Two engine nodes, each large enough for INT8."""
    kernels = [nets.weight(3, 3, 16, 32), nets.weight(3, 3, 32, 32)]

    def serve(images):
        x = tf.nn.relu(tf.nn.conv2d(tf.tile(images, [1, 1, 1, 6])[..., :16], kernels[0], 1, "SAME"))
        return {"y": tf.nn.relu(tf.nn.conv2d(nets.unsupported(x), kernels[1], 1, "SAME") + 0.1)}

    folder = tmp_path_factory.mktemp("split") / "model"
    return support.save_function(folder, serve, nets.IMAGES, kernels=kernels)


def auto(source, folder, batches=BATCHES, **options):
    return support.convert(source, batches, destination=folder, precision_mode="auto", **options)


def answers_on_engines(source, converted, nodes, limit=0.01):
    with support.counting() as counts:
        actual = support.call(converted, BATCHES[0])["y"]
    assert (counts.engine_runs, counts.fallback_runs) == (nodes, 0)
    assert support.cosine_distance(actual, support.call(source, BATCHES[0])["y"]) < limit


def compiled_functions(folder):
    functions = locate.read_proto(folder).meta_graphs[0].graph_def.library.function
    compiled = [f for f in functions if "_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b]
    return {tuple(node.op for node in function.node_def) for function in compiled}


def test_each_node_gets_its_own_fastest_precision_and_the_report_shows_the_race(
    split, tmp_path, clock
):
    clock([1, 2, 3, 4], [2, 1, 3, 4])
    described = report.read(auto(split, tmp_path))
    assert [segment.precision for segment in support.segments_of(tmp_path)] == ["FP16", "INT8"]
    answers_on_engines(split, tmp_path, nodes=2)
    entrants = described["races"][1]["entrants"]
    times = [(entrant["name"], entrant["ms"]) for entrant in entrants]
    assert times == [("TensorFlow", 4), ("XLA", 3), ("FP16", 2), ("INT8", 1)]
    assert entrants[2]["error"] < entrants[3]["error"] < 0.01
    assert "which INT8 won: TensorFlow: 4 ms" in " ".join(" ".join(report.text(described)).split())
    assert "INT8 (won)" in report.page(described)


def test_a_faster_engine_loses_if_its_error_is_too_large(split, tmp_path, clock, monkeypatch):
    monkeypatch.setitem(comparison.TOLERANCES, "INT8", 1e-9)
    monkeypatch.setattr(Calibration, "checks_budget", False)  # It would leave no INT8 to race.
    clock([2, 1, 3, 4], [2, 1, 3, 4])
    races = report.read(auto(split, tmp_path))["races"]
    assert [each["winner"] for each in races] == ["FP16", "FP16"]
    assert races[0]["entrants"][3]["note"] == "its error is above 1e-09"
    answers_on_engines(split, tmp_path, nodes=2, limit=1e-4)


def test_max_error_holds_for_the_users_metric(split, tmp_path, clock):
    clock([2, 3, 4], [2, 3, 4])  # The budget leaves no layer in INT8.

    def differs(expected, actual):
        return float(np.abs(expected["y"] - actual["y"]).max() > 1e-5)

    auto(split, tmp_path, max_error=0.5, error_metric=differs)
    support.assert_close(support.call(tmp_path, BATCHES[0]), support.call(split, BATCHES[0]))
    assert len(report.read(tmp_path)["races"]) == 2


@pytest.mark.parametrize("engines", [1, 0])
def test_a_node_that_xla_wins_is_compiled(split, tmp_path, clock, engines):
    clock([2, 3, 1, 4], [1, 2, 3, 4] if engines else [2, 3, 1, 4])
    auto(split, tmp_path / "out")
    assert len(compiled_functions(tmp_path / "out")) == 2 - engines
    answers_on_engines(split, tmp_path / "out", nodes=engines, limit=1e-4)
    again = support.convert(tmp_path / "out", BATCHES)
    support.assert_same_on_engines(split, again, BATCHES[:1], nodes=2)


def test_xla_reads_an_embedding_from_its_variable(tmp_path, clock):
    table, kernel = nets.weight(10, 8), nets.weight(8, 8)
    source = support.save_function(
        tmp_path / "m",
        lambda ids: nets.dense(tf.gather(table, ids), kernel * 2),
        tf.TensorSpec([None], tf.int32),
        weights=[table, kernel],
    )
    ids = np.arange(4, dtype="i")
    clock([2, 2, 1, 3])
    converted = auto(source, tmp_path / "out", [ids])
    assert len(compiled_functions(converted)) == 1
    support.assert_close(support.call(converted, ids), support.call(source, ids))


def test_xla_does_not_enter_for_many_shapes(dense, tmp_path, clock):
    clock([2, 2.5, 3])
    (found,) = report.read(auto(dense, tmp_path, [nets.normal(n, 8) for n in range(1, 10)]))[
        "races"
    ]
    assert (
        found["winner"] == "FP16" and "each of the data's 9 shapes" in found["entrants"][1]["note"]
    )


def test_a_race_is_run_on_real_requests(tmp_path, clock):
    kernel = nets.weight(8, 8)

    def serve(x):
        return nets.dense(tf.gather(x, tf.where(x[:, 0] > 0)[:, 0]), kernel)

    source = support.save_function(tmp_path / "m", serve, nets.ROWS, kernel=kernel)
    clock([1, 2])
    with pytest.warns(TftrtWarning, match="depend on what Where"):
        converted = support.convert(source, [nets.normal(32, 8)], never_slower=True)
    assert report.read(converted)["engines"][0]["timing"] == {"engine_ms": 1, "original_ms": 2}


@pytest.fixture(scope="module")
def stepper(tmp_path_factory):
    """A compiled loop that only its data ends, with a heavy step."""
    kernel = nets.weight(3, 3, 3, 3)

    @tf.function(jit_compile=True)
    def settle(x):
        def step(x, left):
            return tf.tanh(tf.nn.conv2d(x, kernel, 1, "SAME") + 0.1), left / 2

        return tf.while_loop(lambda x, left: left > 1, step, (x, tf.reduce_max(x) * 2))[0]

    folder = tmp_path_factory.mktemp("stepper") / "model"
    return support.save_function(
        folder, lambda images: {"y": settle(images)}, nets.IMAGES, kernel=kernel
    )


@pytest.mark.parametrize("options", [{"never_slower": True}, {"precision_mode": "auto"}])
@pytest.mark.parametrize("source_ms", [1, 3])
def test_a_compiled_source_is_raced_whole(stepper, tmp_path, clock, source_ms, options):
    """The step's engine beats the step's ops, and may still lose to the one program."""
    clock([1, 2] if "never_slower" in options else [1, 2, 3, 4], [source_ms, 2])
    converted = support.convert(stepper, BATCHES, destination=tmp_path, **options)
    described = report.read(converted)
    text, whole = " ".join(" ".join(report.text(described)).split()), described["races"][-1]
    assert [entrant["ms"] for entrant in whole["entrants"]] == [source_ms, 2]
    assert "the signature 'serving_default'" in text and "Converted" in report.page(described)
    if source_ms == 3:
        support.assert_same_on_engines(stepper, converted, BATCHES[:1], atol=0.01)
    else:
        assert locate.read_proto(converted) == locate.read_proto(stepper)
        assert "took 1 ms, against 2 ms once converted" in text and "is unchanged" in text


def test_a_source_that_would_keep_compiling_is_not_raced_whole(stepper, tmp_path, clock):
    clock([1, 2])
    batches = [nets.images(rows, 8) for rows in range(1, 10)]
    converted = support.convert(stepper, batches, destination=tmp_path, never_slower=True)
    assert len(report.read(converted)["races"]) == len(support.segments_of(converted)) == 1


def test_auto_needs_data(dense, tmp_path, clock):
    converter = support.converter_for(dense, precision_mode="AUTO")
    with pytest.raises(StateError, match="AUTO needs calibration data"):
        converter.save(tmp_path)
    with pytest.raises(InputError, match="live_calibration_requests has none"):
        support.converter_for(dense, precision_mode="AUTO", live_calibration_requests=4)
    with pytest.raises(InputError, match="FP8, AUTO"):
        support.converter_for(dense, precision_mode="fastest")


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="there is a GPU")
def test_with_no_gpu_auto_says_so_and_chooses_fp16(split, tmp_path):
    with pytest.warns(TftrtWarning, match="cannot time engines here.*no GPU.*FP16.*not checked"):
        auto(split, tmp_path, max_error=0.01)
    assert [segment.precision for segment in support.segments_of(tmp_path)] == ["FP16", "FP16"]
    answers_on_engines(split, tmp_path, nodes=2)


def test_where_it_can_time_the_command_line_keeps_no_loser(dense, tmp_path, clock):
    np.save(tmp_path / "x.npy", nets.normal(4, 8))
    cli, flags = Cli(), ["--data", tmp_path / "x.npy", "--strategy", "Optimal", "--no-measure"]
    assert cli.json("convert", dense, tmp_path / "kept", *flags)["engines"]
    cli.keeps_slower = False
    clock([2, 1])
    printed = cli("convert", dense, tmp_path / "raced", *flags).stdout
    assert "the model is unchanged, and no faster than its source" in " ".join(printed.split())
    assert not support.segments_of(tmp_path / "raced")


@pytest.mark.gpu
def test_on_a_gpu_every_entrant_is_timed_and_the_fastest_is_kept(split, tmp_path):
    assert race.obstacle(None) is None
    races = report.read(auto(split, tmp_path))["races"]
    assert len(races) == 2
    for each in races:
        assert [e["name"] for e in each["entrants"]] == ["TensorFlow", "XLA", "FP16", "INT8"]
        assert all(e["ms"] for e in each["entrants"] if e["name"] != "XLA")
        times = {e["name"]: e["ms"] for e in each["entrants"] if not e["note"]}
        assert times[each["winner"]] == min(times.values())
    kept = [each["winner"] for each in races if each["winner"] in ("FP16", "INT8")]
    assert [segment.precision for segment in support.segments_of(tmp_path)] == kept
    answers_on_engines(split, tmp_path, nodes=len(kept))


def test_int8_must_beat_fp16_too_and_the_next_conversion_follows(split, clock, tmp_path):
    clock([1, 2, 3], [2, 1, 3])  # INT8, FP16 and TensorFlow.
    options = {"precision_mode": "INT8", "never_slower": True, "keep_float": "none"}
    with pytest.warns(TftrtWarning, match="is FP16, which took 1 ms here. In INT8, it took 2 ms"):
        converted = support.convert(split, BATCHES, destination=tmp_path / "old", **options)
    again = support.convert(split, BATCHES, destination=tmp_path / "new", like=converted)
    for folder in (converted, again):
        assert [segment.precision for segment in support.segments_of(folder)] == ["INT8", "FP16"]
        answers_on_engines(split, folder, nodes=2)
