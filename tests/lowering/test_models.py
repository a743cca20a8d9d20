"""Small versions of well-known models: one engine each, at shapes that build() did not see."""

import pytest

from benchmarks import coverage, models


@pytest.mark.parametrize("name", models.NAMES)
def test_one_engine(name, tmp_path):
    result = coverage.measure(models.build(name, small=True), tmp_path)
    assert result.passed, result


@pytest.mark.gpu
@pytest.mark.parametrize("name", models.NAMES)
def test_one_tensorrt_engine(name, tmp_path):
    result = coverage.measure(models.build(name, small=True), tmp_path)
    assert result.passed and "tensorrt" in result.backend, result
