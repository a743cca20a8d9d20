import numpy as np
import pytest

from benchmarks.speed import artifacts, contenders, measure, results
from benchmarks.speed.cases import Case


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    case = Case(tmp_path_factory.mktemp("speed"), "mobilenet_v2", "2", small=True, level=0)
    artifacts._export([case])
    artifacts._build(case, "ours-fp16")
    assert list(artifacts.build_seconds(case)) == ["ours-fp16"]
    return case


def test_a_wrong_answer_a_fallback_and_a_peer_that_fails_get_no_ratio(case, monkeypatch):
    noise = contenders.Function(lambda images: {"output": images[:, 0, 0, :1]}, case.batches())
    monkeypatch.setattr(contenders, "frozen_xla", lambda *_: noise)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # So the C++ loader has no backend.
    record = measure.run(case, without=["ours-int8"], seconds=0)
    rows = record["contenders"]
    assert rows["ours-fp16"]["problem"] is None and np.isfinite(rows["ours-fp16"]["p99_ms"])
    assert results.ratio(rows, "original", "ours-fp16", "median_ms") > 0
    for name, problem in {
        "xla": "wrong",
        "ours-fp16 C++": "fell back",
        "ceiling": "not built",
    }.items():
        (line,) = (line for line in results.table([record]).splitlines() if f"| {name} |" in line)
        assert problem in line and not "".join(line.split("|")[5:]).strip()
        assert results.ratio(rows, "original", name, "median_ms") is None
