"""Batches as people train on them: with labels, as DataFrames, and with a short last one."""

import numpy as np
import pytest
import tensorflow as tf

from tests.data.test_sources import IDS, ONE, ROWS, TWO, read
from tftrt_ext.core.graph import TensorSpec
from tftrt_ext.data.labels import labels_of
from tftrt_ext.errors import InputError

Y, W = np.array([1, 0, 1, 1, 0]), np.linspace(1, 2, 5)


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("signatures", "batch", "values", "weights"),
    [
        (ONE, (ROWS, Y), {"y": Y}, {}),
        (ONE, [ROWS, Y.tolist()], {"y": Y}, {}),
        (ONE, (tf.constant(ROWS), tf.constant(Y), W), {"y": Y}, {"y": W}),
        (ONE, ({"x": ROWS}, {"a": Y, "b": W}, {"b": W}), {"a": Y, "b": W}, {"b": W}),
        (ONE, ((ROWS,), (tf.constant(Y), W), W), {"0": Y, "1": W}, {"0": W, "1": W}),
        (ONE, {"x": ROWS, "labels": Y, "sample_weight": W}, {"labels": Y}, {"labels": W}),
        (TWO, ((IDS, ROWS), Y), {"y": Y}, {}),
        (TWO, ([IDS, ROWS], Y, W), {"y": Y}, {"y": W}),
        (TWO, ({"x": ROWS, "ids": IDS}, Y), {"y": Y}, {}),
    ],
)
def test_labels_are_set_apart_and_kept(signatures, batch, values, weights):
    (first,) = read(iter([batch]), signatures)
    (checked_again,) = read([first], signatures)
    for found in (first, checked_again):
        assert list(found) == list(signatures["serving_default"])
        np.testing.assert_array_equal(found["x"], ROWS, strict=True)
        assert lists(labels_of(found).values) == lists(values)
        assert lists(labels_of(found).weights) == lists(weights)


@pytest.mark.parametrize("y", [None, tf.ragged.constant([[1], [], [2, 3], [], []]), [[1], []]])
def test_labels_that_are_not_dense_are_no_obstacle(y):
    (batch,) = read([(ROWS, y)])
    assert batch["x"].tolist() == ROWS.tolist() and labels_of(batch) is None


def test_two_rows_or_two_inputs_are_not_taken_for_labels():
    (rows,) = read([list(ROWS[:2])])
    (inputs,) = read([(list(IDS[:2]), ROWS[:2])], TWO)
    for batch in (rows, inputs):
        assert batch["x"].tolist() == ROWS[:2].tolist() and labels_of(batch) is None


def test_a_short_last_batch_is_filled_and_the_repeats_weigh_nothing():
    fixed = {"serving_default": {"x": TensorSpec("float32", (3, 2))}}
    _, last = read(tf.data.Dataset.from_tensor_slices((ROWS, Y)).batch(3), fixed)
    assert last["x"].tolist() == ROWS[[3, 4, 3]].tolist()
    assert lists(labels_of(last).values) == {"y": [1, 0, 1]}
    assert lists(labels_of(last).weights) == {"y": [1, 1, 0]}
    for wrong in ([ROWS[:2]], [ROWS[:3], ROWS], [ROWS[:3], ROWS[:0]]):
        with pytest.raises(InputError, match=r"takes \(3, 2\)"):
            read(wrong, fixed)


def test_a_data_frame_gives_its_columns_by_name():
    pandas = pytest.importorskip("pandas")
    specs = {"age": TensorSpec("float32", (None, 1)), "town": TensorSpec("string", (None,))}
    frame = pandas.DataFrame({"id": 7, "town": "é", "age": range(40), "target": 1})
    frame = frame.astype({"town": "category"})[::-1]
    first, last = read(frame, {"serve": specs})
    assert len(first["age"]) == 32
    assert lists(last) == {"age": [[n] for n in range(7, -1, -1)], "town": ["é".encode()] * 8}
    assert lists(labels_of(last).values) == {"target": [1] * 8}
    (paired,) = read([(frame, frame["id"])], {"serve": specs})
    assert lists(labels_of(paired).values) == {"y": [7] * 40}
    with pytest.raises(InputError, match=r"batch 0 lacks the columns \['age'\]. It has \['id'"):
        read(frame.rename(columns={"age": "Age"}), {"serve": specs})


def test_a_data_frame_is_the_matrix_of_the_only_input():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": ROWS[:, 0].astype(int), "y": ROWS[:, 1]})
    for source in (frame, [frame], [(frame,)], frame.set_axis(["a", "b"], axis=1).assign(y=Y)):
        (batch,) = read(source)
        np.testing.assert_array_equal(batch["x"], ROWS, strict=True)
