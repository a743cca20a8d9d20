import contextlib
import dataclasses
import itertools

import pytest

from tests.runtime.support import stats_of
from tftrt_ext import bundle, runtime


class Running:
    """One loaded segment. Calling it runs the op, and gives None for a fallback."""

    def __init__(self, loaded, segment):
        self.loaded, self.segment = loaded, segment
        self.key = loaded.bundle.keys[segment.name]
        self.path = loaded.bundle.path

    def __call__(self, *inputs):
        outputs = runtime.run(self.loaded, self.segment.name, inputs)
        return outputs and [output.numpy() for output in outputs]

    def answer(self, *inputs):
        outputs = self(*inputs)
        assert outputs is not None, stats_of(self.segment)
        return outputs

    def plans(self, **options):
        return runtime.build_plans(self.loaded, self.segment.name, **options)

    def with_plans(self, **options):
        """The segment with its plans, under a name whose counters start at 0."""
        plans = self.plans(**options)
        assert not [plan for plan in plans if isinstance(plan, str)]
        return dataclasses.replace(self.segment, name=self.segment.name + "+", plans=tuple(plans))


@pytest.fixture
def start(tmp_path):
    """Writes a segment to a bundle, and loads it until the test ends."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(segment):
            written = bundle.write(tmp_path / f"{next(numbers)}.bundle", [segment])
            return Running(stack.enter_context(runtime.load(written)), segment)

        yield start


@pytest.fixture
def onnx_runtime(monkeypatch):
    monkeypatch.setenv("TFTRT_EXT_BACKEND", "onnxruntime")
