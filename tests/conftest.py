import gc
import os
import threading

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["TFTRT_EXT_CACHE_DIR"] = ""  # No test may find another's plans.
os.environ["COLUMNS"] = "80"  # Reports wrap at the terminal's width, which differs under xdist.

import pytest
import tensorflow as tf

from tests import nets
from tftrt_ext.runtime.backends.onnx_runtime import OnnxRuntime

# Where there is no GPU, a second CPU stands for it in the tests of placement.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# The reference answers must be true FP32, on a GPU too.
tf.config.experimental.enable_tensor_float_32_execution(False)


def pytest_collection_modifyitems(items):
    if not tf.config.list_physical_devices("GPU"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Every build collects garbage, and would otherwise walk every imported library."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def convnet(tmp_path_factory):
    return nets.save_convnet(tmp_path_factory.mktemp("convnet") / "model")


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return nets.save_dense(tmp_path_factory.mktemp("dense") / "model")


@pytest.fixture
def builds_held(monkeypatch):
    """A context in which no CPU build ends. It could otherwise beat the request that began it."""
    gate, build = threading.Lock(), OnnxRuntime.build

    def gated(self, spec):
        assert gate.acquire(timeout=60)
        gate.release()
        return build(self, spec)

    monkeypatch.setattr(OnnxRuntime, "build", gated)
    return gate
