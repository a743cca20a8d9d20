import asyncio
import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import library
from benchmarks.speed import cases, in_tensorflow, measure, results
from benchmarks.speed.preparing import Contender
from benchmarks.speed.processes import Failure, Process
from tests import support

pytestmark = pytest.mark.slow


def run(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.speed", folder, "--small", "--rounds", "1"]
    command += ["--cases", "hf_bert", "--fp32", "--int8", *arguments]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True, timeout=900)
    assert not done.stderr
    return done.returncode, json.loads((folder / "results.json").read_text())


def test_the_command_times_what_it_can_and_says_why_not_the_rest(tmp_path):
    broken = shlex.join([sys.executable, "-c", "import no_such_package"])
    status, records = run(tmp_path, "--torch-python", broken, "--flags=--optimization-level 0")
    workloads = records["hf_bert"]["workloads"]
    assert status == 1 and list(workloads) == ["1x32", "2x64", "2x128", "2x100"]
    for rows in workloads.values():
        assert "No module named 'no_such_package'" in rows.pop("torch")["problem"]
        assert list(rows) == ["original", "xla", "ours-fp16", "ours-fp16-load"]
        assert all(row[key] > 0 for row in rows.values() for key in results._FIGURES), rows
        assert rows["xla"]["error"] > 1e-9, "it did not compute in FP16"
    (engine,) = records["hf_bert"]["conversions"]["ours-fp16"]["engines"]
    assert engine["precision"] == "FP16"
    assert all(profile["plans"][0]["bytes"] for profile in engine["profiles"])
    assert "| hf_bert | 2x128 |" in (tmp_path / "table.md").read_text()


def test_the_deadline_stops_what_is_not_built(tmp_path):
    status, records = run(tmp_path, "--deadline", "0")
    rows = records["hf_bert"]["workloads"]["1x32"]
    assert status == 1 and len(rows) == 4
    assert all("out of time" in row["problem"] for row in rows.values())


def test_a_process_that_dies_is_a_failure_from_then_on(tmp_path):
    async def ask_twice():
        process = await Process.start([sys.executable, "-c", "input(); 1/0"], None, tmp_path / "a")
        for _ in range(2):
            with pytest.raises(Failure, match=r"status 1 .*ZeroDivisionError"):
                await process.ask("anything", 60)

    asyncio.run(ask_twice())


class Scripted:
    """In place of a worker's process: every call takes `ms`."""

    def __init__(self, ms, problem=None):
        self.replies = {"queued": ms, "waited": [2 * ms], "concurrent": ms / 2, "problem": problem}

    async def ask(self, message, _seconds):
        if self.replies["problem"] == "dies":
            raise Failure("died")
        return self.replies[message[1]]


def test_a_wrong_answer_a_fallback_and_a_crash_get_no_figure():
    right = np.ones((1000, 4))
    one_wrong_row = np.concatenate([right[1:], 1.2 * right[:1]])
    scripts = {
        "original": (Scripted(8), right),
        "xla": (Scripted(1), one_wrong_row),
        "torch": (Scripted(1, "dies"), right),
        "ours-int8": (Scripted(1), right * np.nan),
        "ours-fp16": (Scripted(2), right),
        "ours-fp32": (Scripted(1, "fell back"), right),
    }
    contenders = {n: Contender(p, {"1": a}, {"1": 1}, {}, 0) for n, (p, a) in scripts.items()}
    records = {"vit": {"workloads": {"1": asyncio.run(measure.race(contenders, "1", 2))}}}
    lines = results.tables(records).splitlines()
    assert [line for line in lines if line.startswith("| vit")] == [
        "| vit | 1 | 16.0 | - | - | - | 4.00 | - | - | - | - | - |",
        "| vit | 1 | 4.00 | - | - | - | 1.00 | - | - | - | - | - |",
        "| vit | 1 | 8.00 | - | - | - | 2.00 | - | - | - | - | - |",
    ]
    assert [line for line in lines if line.startswith("- ")] == [
        "- vit, 1, xla: answered wrongly, at a distance of 0.02",
        "- vit, 1, torch: died",
        "- vit, 1, ours-int8: answered wrongly, at a distance of nan",
        "- vit, 1, ours-fp32: fell back",
    ]


def test_a_generator_may_tip_a_few_tokens_but_not_a_row():
    right = np.arange(1.0, 401).reshape(4, 100)
    tipped, wrong = right.copy(), right.copy()
    tipped[0, -5:], wrong[1] = 3000, right[1] + 1
    answers = {"original": right, "xla": tipped, "ours-fp16": wrong}
    contenders = {n: Contender(Scripted(1), {"1": a}, {"1": 1}, {}, 0) for n, a in answers.items()}
    rows = asyncio.run(measure.race(contenders, "1", 1, gives_tokens=True))
    assert rows["xla"]["error"] == 0.0125 and "wrongly" in rows["ours-fp16"]["problem"]


def test_a_fallback_counts_against_its_own_workload(tmp_path):
    library.build("hub_vit", library.TINY).save(tmp_path / "vit")
    seen, unseen = (library.request("hub_vit", library.TINY, count) for count in (1, 9))
    options = {"dynamic_shape_profile_strategy": "Optimal", "allow_build_at_runtime": False}
    model = tf.saved_model.load(support.convert(tmp_path / "vit", [seen], **options))
    function = model.signatures["serving_default"]
    missing, hitting = (in_tensorflow.Converted(function, [batch]) for batch in (unseen, seen))
    for runner in (missing, hitting):
        runner.queued(2)
    assert "fell back 2 times" in missing.problem() and hitting.problem() is None


@pytest.mark.parametrize(
    ("model", "workload"), [("hf_bert", "mixed"), ("hf_bert", "padded"), ("hub_vit", "mixed")]
)
def test_a_stream_is_timed_on_another_draw_than_was_converted(model, workload):
    case = cases.Case(f"{model}:mixed", "")
    timed = case.workloads()[workload]
    drawn = [[next(iter(batch.values())).shape for batch in b] for b in (case.sample(), timed)]
    assert drawn[0] != drawn[1] and min(len(set(shapes)) for shapes in drawn) > 8
    buckets = {next(iter(case.bucketed(batch).values())).shape[:2] for batch in timed}
    assert len(buckets) <= 24 and {rows for rows, _ in buckets} == {1, 2, 4, 8, 16, 32}


def test_the_plot_needs_only_the_results(tmp_path):
    plot = pytest.importorskip("benchmarks.speed.plot", exc_type=ImportError)
    rows = {"original": {"waited_ms": 31.4}, "xla": {"problem": "no"}, "ours": {"waited_ms": 1.59}}
    plot.draw({"vit": {"workloads": {"1": rows}}}, tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert "31.4 (cut)" in drawn and ">1.59<" in drawn and ">xla<" not in drawn
