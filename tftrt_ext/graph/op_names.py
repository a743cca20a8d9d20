"""Name the ops and the asset that a converted model uses."""

import re

ENGINE = "TftrtExt>TRTEngineOp"
WEIGHTS = "TftrtExt>Weights"
VARIABLES = "TftrtExt>Variables"
BUNDLE_HANDLE = "TftrtExt>BundleHandle"
LOAD_BUNDLE = "TftrtExt>LoadBundle"

ASSIGNMENTS = ("Assign", "AssignVariableOp")
"""TensorFlow's ops that set a TF1 variable and a resource variable."""

RESTORED_WEIGHT = "_tftrt_weight"
"""An attribute of the `Const` nodes that replace the outputs of a `WEIGHTS` node."""
STANDS_FOR = "_tftrt_stands_for"
"""An attribute of the `Identity` nodes that replace an inlined branch's results: the old name."""
REASON = "_tftrt_reason"
"""An attribute of a node that was left as it is before partitioning: why."""
SOURCE_PRECISION = "_tftrt_source_precision"
"""An attribute of a function whose arithmetic was widened: the precision that it had."""

BUNDLE_ATTRS = {
    ENGINE: "segment",
    WEIGHTS: "segment",
    VARIABLES: "segment",
    BUNDLE_HANDLE: "digest",
}
"""The attribute by which each op names something in the bundle."""


def bundle_name(digest: str) -> str:
    return f"engines-{digest[:16]}.tftrt"


def is_bundle(asset_name: str) -> bool:
    """Recognise a bundle's name, to which TensorFlow may add a number when it saves again."""
    return re.fullmatch(r"engines-[0-9a-f]+\.tftrt\d*", asset_name) is not None
