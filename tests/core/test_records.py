"""A segment's records, and the JSON that a bundle holds them as."""

import json

import pytest

from tftrt_ext.core.records import LayerOutcome, Records, Sketch, parse

VERSION_1 = {
    "origin": {"model": "ab12", "places": [["serving_default"], ["other", "while", "0"]]},
    "live": {"precision": "INT8", "algorithm": "mse", "keep_float": ["*/head/*"]},
    "algorithm": "mse",
    "calibrated_on": "CPU",
    "ranges": {"é:0": 1.5},
    "histograms": {"é:0": {"peak": float("inf"), "counts": [3, 0, 1]}},
    "layers": [
        {
            "name": "a/Conv",
            "tf_node": "a",
            "op": "Conv",
            "multiply_adds": None,
            "quantized": False,
            "reason": "keep_float names it",
        }
    ],
    "multiply_adds": 9,
    "quantized_multiply_adds": 4,
    "equalized": ["b:0"],
    "smoothed": ["c:0"],
    "budget": {
        "max_error": 0.01,
        "metric": "cosine distance",
        "initial_error": 0.2,
        "error": 0.0,
        "met": True,
        "moved": [["node", "a/Conv"]],
        "sensitivity": [["node", "a/Conv", 0.5]],
        "batches": 2,
        "trials": 3,
        "held_out": False,
    },
    "timing": {"engine_ms": 1.0, "original_ms": 2.0},
    "build_errors": ["refused"],
}


def test_the_first_formats_json_is_read_whole():
    records = parse(Records, VERSION_1)
    assert json.loads(records.to_json()) == VERSION_1
    assert isinstance(records.layers[0], LayerOutcome)
    assert records.histograms == {"é:0": Sketch(float("inf"), (3, 0, 1))}
    assert records.budget.moved == (("node", "a/Conv"),)


def test_absent_and_unknown_keys_are_harmless():
    assert parse(Records, {"later": [1], "budget": None}) == Records()
    assert Records().to_json() == "{}"


def test_a_record_that_lacks_a_field_is_refused():
    with pytest.raises(TypeError, match="original_ms"):
        parse(Records, {"timing": {"engine_ms": 1.0}})
