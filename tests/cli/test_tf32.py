import pytest
import tensorflow as tf

from tests import support


@pytest.mark.parametrize(
    ("in_tensorflow", "flags", "expected"),
    [(True, [], True), (False, [], False), (True, ["--no-tf32"], False), (False, ["--tf32"], True)],
)
def test_tf32_follows_tensorflow_unless_it_is_given(
    cli, models, tmp_path, in_tensorflow, flags, expected
):
    options = "--precision", "fp32", "--optimization-level", 0, "--no-measure", *flags
    shape = "--shape", "1x8x8x3"
    tf.config.experimental.enable_tensor_float_32_execution(in_tensorflow)
    try:
        (engine,) = cli.json("convert", models / "whole", tmp_path / "m", *shape, *options)[
            "engines"
        ]
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    (segment,) = support.segments_of(tmp_path / "m")
    assert engine["tf32"] is segment.options.tf32 is expected
    assert cli.json("verify", tmp_path / "m", *shape)["tolerance"] == (1e-4 if expected else 1e-6)
