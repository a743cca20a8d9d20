"""The ops that a converted model uses."""

ENGINE = "TftrtExt>TRTEngineOp"
WEIGHTS = "TftrtExt>Weights"
BUNDLE_HANDLE = "TftrtExt>BundleHandle"
LOAD_BUNDLE = "TftrtExt>LoadBundle"

BUNDLE_SUFFIX = ".tftrt"
