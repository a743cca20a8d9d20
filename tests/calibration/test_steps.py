"""A step can read the data as often as it likes, and change weights."""

import numpy as np

from tests.calibration.nets import Net, batches, calibrate, relative_error, run
from tests.test_examples import code_of
from tftrt_ext.calibration import steps
from tftrt_ext.precision.editing import Editor, constant

DATA = batches(4, 32, count=8)


def dense():
    net = Net([None, 32])
    return net.segment(net.dense("x", 32, 32, name="layer"))


def test_every_pass_leaves_out_the_batches_of_the_budget(monkeypatch):
    passes = [[], []]

    def twice(calibration):
        for seen in passes:
            calibration.run({"net": seen.extend}, "Looking")

    monkeypatch.setattr(steps, "STEPS", [*steps.STEPS[:-1], twice, steps.STEPS[-1]])
    result = calibrate(dense(), DATA, max_error=0.01).records.budget
    assert result.held_out and result.batches == 2
    for seen in passes:
        np.testing.assert_array_equal(seen, [DATA[i] for i in (0, 2, 3, 4, 6, 7)])


def test_the_guides_example(monkeypatch):
    names = {"Calibration": steps.Calibration}
    exec(next(code for code in code_of("CONTRIBUTING.md") if "spare_the_head" in code), names)
    monkeypatch.setattr(steps, "STEPS", [*steps.STEPS, names["spare_the_head"]])
    (layer,) = calibrate(dense(), DATA).records.layers
    assert (layer.quantized, layer.reason) == (False, "it is the last layer")


def test_changed_weights_reach_the_quantized_forms_alone(monkeypatch):
    def negate(calibration):
        (q,) = calibration.quantizations
        editor = Editor(q.model)
        node = editor.nodes["layer"]
        node.replace_input_with(1, editor.constant("negated", -constant(node.inputs[1])))
        q.model = editor.model

    monkeypatch.setattr(steps, "STEPS", [*steps.STEPS, negate])
    segment, expected = calibrate(dense(), DATA), run(dense(), "float", DATA[0])
    np.testing.assert_array_equal(run(segment, "float", DATA[0]), expected)
    assert relative_error(run(segment, "weak", DATA[0]), -expected) < 0.02
