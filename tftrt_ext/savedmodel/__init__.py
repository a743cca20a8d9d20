"""Read and rewrite a SavedModel's protos."""

from tftrt_ext.savedmodel.analysis import graph_of

__all__ = ["graph_of"]
