import dataclasses
import shutil

import numpy as np
import pytest

from benchmarks.speed import artifacts, contenders, measure, results
from benchmarks.speed.cases import Case
from tests import support


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    case = Case(tmp_path_factory.mktemp("speed"), "mobilenet_v2", "2", small=True, level=0)
    artifacts.export([case])
    artifacts.convert(case, "ours-fp16")
    assert list(artifacts.build_seconds(case)) == ["ours-fp16"]
    return case


def test_a_wrong_answer_a_fallback_and_a_peer_that_fails_get_no_ratio(case, monkeypatch):
    noise = contenders.Function(lambda images: {"output": images[:, 0, 0, :1]}, case.batches())
    monkeypatch.setattr(contenders, "frozen_xla", lambda *_: noise)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # So the C++ loader has no backend.
    race = measure.Race(case, without=["ours-int8"])
    record = race.run(seconds=0)
    race.close()
    rows = record["contenders"]
    assert rows["ours-fp16"]["problem"] is None and np.isfinite(rows["ours-fp16"]["p99_ms"])
    assert results.ratio(rows, "original", "ours-fp16", "median_ms") > 0
    lines = results.tables([record]).splitlines()
    cells = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    times, ratios = dict(cells[:-3]), dict(zip(cells[-3], cells[-1], strict=True))
    for name, problem in {
        "xla": "wrong",
        "ours-fp16 C++": "fell back",
        "ceiling": "not built",
    }.items():
        (line,) = (line for line in lines if f", {name}: " in line)
        assert problem in line and times[name] == "-"
        assert results.ratio(rows, "original", name, "median_ms") is None
    assert [column for column, cell in ratios.items() if "," in cell] == ["original / ours"]


def test_the_command_fails_when_a_case_cannot_be_timed(tmp_path):
    arguments = [tmp_path, "--models", "resnet50", "--workloads", "1", "--steps", "time", "draw"]
    with pytest.raises(AssertionError, match="Not timed: resnet50 at 1"):
        support.run_python("-m", "benchmarks.speed", *arguments)


def test_int8_reads_the_ranges_of_another_export(case, tmp_path):
    artifacts.calibrate(case)
    other = dataclasses.replace(case, folder=tmp_path)
    artifacts.export([other])
    shutil.copy(case.calibration_cache, other.calibration_cache)
    artifacts.convert(other, "ours-int8")
    assert [s.precision for s in support.segments_of(other.path("ours-int8"))] == ["INT8"]
