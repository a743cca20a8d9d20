"""The forms and the statistics, through TensorRT on a GPU."""

import contextlib
import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tests.calibration import inspection, nets
from tests.calibration.nets import Net, batches, calibrate, relative_error, run
from tftrt_ext import bundle, runtime
from tftrt_ext.calibration.collect import gpu
from tftrt_ext.calibration.collect.observer import Observer, Probe
from tftrt_ext.calibration.collect.statistics import Channels, Histogram
from tftrt_ext.core.profiles import Profile
from tftrt_ext.core.segments import EngineOptions

HAZARDS = nets.hazards()


@pytest.fixture
def on_cpu(monkeypatch):
    """Calibrate with no engine, where the test is about something else."""
    monkeypatch.setattr(gpu, "available", lambda: False)


@contextlib.contextmanager
def built(segment, x, folder):
    """The segment with a plan for `x` (or the builder's message), and the loaded bundle."""
    segment = dataclasses.replace(
        segment, profiles=(Profile.exact((x.shape,)),), options=EngineOptions(optimization_level=0)
    )
    with runtime.load(bundle.write(folder / "graph", [segment])) as loaded:
        (plan,) = runtime.build_plans(loaded, segment.name)
    assert not isinstance(plan, str), plan
    segment = dataclasses.replace(segment, plans=(plan,))
    with runtime.load(bundle.write(folder / "planned", [segment])) as loaded:
        yield segment, loaded


def on_tensorrt(segment, x, folder):
    with built(segment, x, folder) as (segment, loaded):
        outputs = runtime.run(loaded, segment.name, [x])
    (row,) = (row for row in runtime.stats() if row.node == segment.name)
    assert outputs is not None and row.backend.startswith("tensorrt"), row
    return segment, outputs[0].numpy()


@pytest.mark.gpu
@pytest.mark.parametrize("name", HAZARDS)
def test_fp16_does_not_overflow(name, tmp_path):
    original, x, needs_data = HAZARDS[name]
    segment = calibrate(original, [x] if needs_data else None, "FP16")
    _, actual = on_tensorrt(segment, x, tmp_path)
    assert relative_error(actual, run(original, "float", x)) < 0.005


def half_net(name):
    net = Net([None, 16, 8, 8], np.float16)
    return net.segment(net.conv(net.op("Relu", net.conv("x", 16, 16)), 16, 16), name=name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (nets.residual_net, (8, 3, 64, 64)),
        (nets.branching_net, (8, 16, 8, 8)),
        (nets.attention_net, (4, 32, 64)),
        (lambda name: nets.attention_net(name, outlier=200), (4, 32, 64)),
        (nets.activations_net, (8, 16, 8, 8)),
        (half_net, (8, 16, 8, 8)),
    ],
    ids=["residual", "branching", "attention", "smoothed", "activations", "half"],
)
def test_int8_agrees_with_the_cpu_backend(make, shape, request, tmp_path, on_cpu):
    original = make(request.node.name)
    data = batches(*shape, dtype=original.inputs[0].dtype)
    segment, actual = on_tensorrt(calibrate(original, data), data[0], tmp_path)
    layers = inspection.engine_layers(bundle.read(tmp_path / "planned"))
    listing = inspection.describe(layers)
    print(listing)
    on_ort, exact = (run(segment, variant, data[0]) for variant in ("weak", "float"))
    # Half precision flips some roundings, so the two differ by about as much as either errs.
    assert relative_error(actual, on_ort) < 1.2 * relative_error(on_ort, exact), listing
    assert relative_error(actual, exact) < 1.3 * relative_error(on_ort, exact), listing
    if make in (nets.residual_net, nets.branching_net):
        assert all(inspection.int8_convolutions(segment, layers).values()), listing


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["BF16", "FP8"])
def test_newer_precisions_run_or_are_refused_clearly(mode, tmp_path, on_cpu):
    trt = pytest.importorskip("tensorrt")
    data = batches(4, 32, 64)
    segment = calibrate(nets.attention_net(f"attention {mode}"), data, mode)
    if int(trt.__version__.split(".")[0]) < 10:
        with pytest.raises(AssertionError, match=f"{mode}.*TensorRT"):
            on_tensorrt(segment, data[0], tmp_path)
    else:
        _, actual = on_tensorrt(segment, data[0], tmp_path)
        assert relative_error(actual, run(segment, "float", data[0])) < 0.15


@pytest.mark.gpu
def test_calibration_runs_on_the_gpu_and_agrees_with_the_cpu(monkeypatch):
    data = batches(4, 3, 32, 32, count=2) + batches(1, 3, 16, 48, count=1)
    assert calibrate(nets.residual_net("little data"), data).records.calibrated_on == "CPU"
    monkeypatch.setattr(gpu, "LEAST_MULTIPLY_ADDS", 1)
    fast = calibrate(nets.residual_net("on the gpu"), data, algorithm="minmax")
    assert fast.records.calibrated_on == "GPU", runtime.stats()
    monkeypatch.setattr(gpu, "available", lambda: False)
    slow = calibrate(nets.residual_net("on the cpu"), data, algorithm="minmax")
    assert fast.records.ranges == pytest.approx(slow.records.ranges, rel=0.01)


@pytest.mark.parametrize("device", ["CPU:0", pytest.param("GPU:0", marks=pytest.mark.gpu)])
def test_tensorflows_reductions_equal_numpys(device):
    x = (
        np.maximum(batches(8, 5, 33, 17)[0] * 100, 0)
        * np.float32([1, -1, 0, 1e-3, 1])[:, None, None]
    )
    with tf.device(device):
        soft = tf.config.get_soft_device_placement()
        tf.config.set_soft_device_placement(False)
        try:
            histogram, moments = (
                gpu.histogram_of(tf.identity(x)),
                gpu.channels_of(tf.identity(x), 1),
            )
            assert gpu.histogram_of(tf.constant([1, np.nan])).peak == np.inf
        finally:
            tf.config.set_soft_device_placement(soft)
    expected = Histogram.of(x)
    assert (histogram.first, histogram.peak) == (expected.first, expected.peak)
    np.testing.assert_array_equal(histogram.counts, expected.counts)
    for actual, wanted in zip(*map(dataclasses.astuple, (moments, Channels.of(x, 1))), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4)


@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("part_bytes", [2**30, 2**14])
def test_the_queueing_observer_agrees_with_the_direct_one(device, part_bytes, monkeypatch):
    """On a CPU its probe runs on ONNX Runtime, through the same op."""
    monkeypatch.setattr(gpu, "_PART_BYTES", part_bytes)
    segment = nets.residual_net(f"queued {device} {part_bytes}")
    probe = Probe.of(segment.variants["float"].model, histograms=True)
    data = batches(2, 3, 16, 16, count=1) + batches(1, 3, 8, 24, count=1)
    direct, queued = (
        Observer(segment, probe),
        gpu.GpuObserver(segment, probe, [(x.shape,) for x in data]),
    )
    with contextlib.closing(queued):
        for x in [*data, batches(3, 3, 8, 8)[0]]:
            assert queued.device == "GPU"
            for observer in (direct, queued):
                observer([x])
                observer.drain()
    assert queued.device == "CPU"  # The last shape was outside the profile.
    assert (len(queued._parts) > 2) == (part_bytes < 2**30)
    assert queued.statistics.shapes == direct.statistics.shapes
    assert queued.statistics.peaks == pytest.approx(direct.statistics.peaks, rel=0.01)


@pytest.mark.gpu
def test_batches_on_the_gpu_are_read():
    from tests.data.test_sources import ROWS, OnlyDLPack, read

    with tf.device("GPU:0"):
        tensor = tf.identity(ROWS)
    for batch in read([tensor, tf.experimental.dlpack.to_dlpack(tensor), OnlyDLPack(tensor)]):
        np.testing.assert_array_equal(batch["x"], ROWS)
