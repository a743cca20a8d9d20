"""Every release must run the models, and read the caches, that earlier ones wrote."""

import json
import os
import resource
import shutil
import signal
import struct
import time
import warnings

import pytest
import tensorflow as tf

from serving.loader import Loader, LoaderError
from tests import support
from tests.serving import stored
from tftrt_ext import bundle, merge_calibration_caches, report
from tftrt_ext.data import warmup
from tftrt_ext.errors import InputError, TftrtWarning

every_model = pytest.mark.parametrize("version", range(1, bundle.VERSION + 1))
every_cache = pytest.mark.parametrize("version", range(1, stored.CACHE_VERSION + 1))


@pytest.fixture(scope="module")
def in_float():
    source = tf.saved_model.load(stored.SOURCE)
    return lambda images: support.call(source, images)["scores"]


@every_model
def test_a_stored_model_gives_its_int8_answers(version, in_float, monkeypatch):
    monkeypatch.setenv("TFTRT_EXT_BACKEND", "onnxruntime")
    folder = stored.model(version)
    (file,) = folder.glob("assets/*")
    assert struct.unpack_from("<q", file.read_bytes(), 8) == (version,)
    with support.counting() as counts:
        model = tf.saved_model.load(folder)
        for images, expected in stored.answers(version):
            # The distance is to the stored answer, and is far less than INT8's own error.
            error = support.relative_error(support.call(model, images)["scores"], expected)
            assert error < support.relative_error(in_float(images), expected) / 10
        for request in warmup.read(folder / warmup.FILE):
            support.call(model, dict(request.inputs), request.signature)
    nodes = 2 if version < 3 else 1  # The loop has since joined the engine.
    counts.assert_on_engines(nodes)
    assert [engine["precision"] for engine in report.read(folder)["engines"]] == ["INT8"] * nodes


@every_model
def test_a_stored_model_runs_with_no_python(version, in_float):
    with Loader(stored.model(version), CUDA_VISIBLE_DEVICES="") as loader:
        for images, _ in stored.answers(version):
            support.assert_close(loader.run({"images": images}), {"scores": in_float(images)})
        assert loader.metrics()["fallback_runs"] > 0


@pytest.mark.gpu
@every_model
def test_tensorrt_builds_a_stored_model_with_no_python(version, in_float):
    profiles = sum(len(s.profiles) for s in support.segments_of(stored.model(version)))
    with Loader(stored.model(version)) as loader:
        deadline = time.monotonic() + 300
        while (
            sum(map(loader.metrics().__getitem__, ("engines_built", "build_failures"))) < profiles
        ):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        for images, _ in stored.answers(version):
            scores = loader.run({"images": images})["scores"]
            assert 1e-4 < support.relative_error(scores, in_float(images)) < 0.05
        metrics = loader.metrics()
    assert metrics["engine_runs"] > 0 and metrics["fallback_runs"] == 0


@every_model
def test_a_stored_model_can_be_converted_again(version, tmp_path):
    again = support.convert(stored.model(version), stored.CALIBRATION, destination=tmp_path)
    support.assert_same_on_engines(stored.SOURCE, again, stored.REQUESTS, nodes=1)


def test_a_newer_model_is_refused_by_name_in_both_loaders(tmp_path):
    folder = shutil.copytree(stored.model(bundle.VERSION), tmp_path / "model")
    (file,) = folder.glob("assets/*")
    data = bytearray(file.read_bytes())
    struct.pack_into("<q", data, 8, bundle.VERSION + 1)
    file.write_bytes(data)
    message = rf"{file.name}.*version {bundle.VERSION + 1}.* {bundle.VERSION}\b.*Upgrade"
    with pytest.raises(LoaderError, match=message):
        Loader(folder)
    with pytest.raises(tf.errors.DataLossError, match=message):
        tf.saved_model.load(folder)


@every_cache
def test_a_stored_cache_stands_in_for_all_of_its_data(version, tmp_path):
    file = shutil.copyfile(stored.cache(version), tmp_path / "cache.json")
    assert json.loads(file.read_text())["version"] == version
    with warnings.catch_warnings():
        warnings.simplefilter("error", TftrtWarning)  # Such as of a layer that has no range.
        converter = support.converter_for(stored.SOURCE, **stored.OPTIONS, calibration_cache=file)
        converter.build()
        converter.save(tmp_path / "cached")
    assert file.read_bytes() == stored.cache(version).read_bytes()

    fresh = tmp_path / "fresh"
    support.convert(stored.SOURCE, stored.CALIBRATION, destination=fresh, **stored.OPTIONS)
    for ours, wanted in zip(*map(support.segments_of, (tmp_path / "cached", fresh)), strict=True):
        assert (ours.precision, ours.profiles) == ("INT8", wanted.profiles)
        assert ours.records.ranges == pytest.approx(wanted.records.ranges, rel=1e-3)
    support.assert_same_on_engines(stored.SOURCE, tmp_path / "cached", stored.REQUESTS, atol=0.05)


def test_a_newer_cache_is_refused_by_name_and_kept(tmp_path):
    newer = json.loads(stored.cache(stored.CACHE_VERSION).read_text())
    newer["version"] += 1
    (file := tmp_path / "newer.json").write_text(json.dumps(newer))
    with pytest.raises(InputError, match=rf"newer\.json.*version {newer['version']}.*Upgrade"):
        support.convert(
            stored.SOURCE,
            stored.CALIBRATION,
            **stored.OPTIONS,
            calibration_cache=file,
            destination=tmp_path / "model",
        )
    assert json.loads(file.read_text()) == newer


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_killed_while_it_writes_a_cache_leaves_the_old_one(tmp_path):
    source = stored.cache(stored.CACHE_VERSION)
    file = shutil.copyfile(source, tmp_path / "cache.json")
    if (child := os.fork()) == 0:
        try:  # The kernel kills it at the file's thousandth byte.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            merge_calibration_caches([source, source], file)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert sorted(path.stat().st_size for path in tmp_path.iterdir())[0] == 1000
    assert file.read_bytes() == source.read_bytes()
