"""Transformers as their libraries write them leave FP32, and TensorRT fuses their attention."""

import numpy as np
import onnx_ir as ir
import pytest

from benchmarks import library
from tests import support
from tests.precision import half
from tftrt_ext.precision.editing import nodes_of

pytestmark = pytest.mark.slow

FAMILIES = [name for name in library.NAMES if name.startswith(("hf_", "hub_"))]
# They have norms that are written out.
WITH_PINS = ("hf_t5", "hub_llama")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(name, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source = tmp_path / "model"
    library.build(name, library.TINY).save(source, states=True)
    batches = [
        library.request(name, library.TINY, rows, length) for rows, length in ((2, 16), (3, 24))
    ]
    converted = support.convert(source, batches, precision_mode="FP16", backend="tensorrt-rtx")

    (segment,) = (
        s for s in support.segments_of(converted) if half.heavy_types(s.variants["strong"])
    )
    assert bool(segment.variants["weak"].float32_nodes) == (name in WITH_PINS)
    assert ("typed" in segment.variants) == (name in WITH_PINS)
    if name == "hf_gpt2":  # 8.6's builder crashes if this selection broadcasts.
        (softmax,) = nodes_of(segment.variants["weak"].model, "Softmax")
        selected = [x.producer().op_type for x in softmax.inputs[0].producer().inputs]
        assert selected == ["Expand", "Add", "Expand"]
    (plan,) = segment.records.plan_contents
    # DeBERTa reshapes its scores after a bias, which the `Attention` op cannot say.
    assert plan.fuses_attention == (name != "hf_deberta") and plan.float32_share == 0
    expected = support.call(source, batches[1])["output"]
    for variant in {"strong", "attention", "typed"} & segment.variants.keys():
        assert half.heavy_types(segment.variants[variant]) == {ir.DataType.FLOAT16}
        actual = half.call(converted, batches[1], variant)["output"]
        assert np.isfinite(actual).all() and support.relative_error(actual, expected) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["hf_bert", "hf_gpt2", "hf_t5", "hf_whisper", "hub_gpt2", "hub_llama"]
)
def test_a_family_on_tensorrt(name, tmp_path):
    """An exact engine, which fuses attention, and a range."""
    source = tmp_path / "model"
    library.build(name, library.TINY).save(source, states=True)
    batches = [library.request(name, library.TINY, *shape) for shape in ((4, 64), (3, 24), (2, 40))]
    converted = support.convert(
        source,
        batches[:2],
        precision_mode="FP16",
        dynamic_shape_profile_strategy="Auto",
        max_profiles=2,
        optimization_level=1,
    )
    for batch in batches[::2]:
        with support.counting() as counts:
            actual = support.call(converted, batch)["output"]
        counts.assert_on_engines(nodes=1)
        assert support.relative_error(actual, support.call(source, batch)["output"]) < 0.005
