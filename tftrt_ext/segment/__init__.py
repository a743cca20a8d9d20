"""Choose the regions of a graph that become engine nodes."""

from tftrt_ext.segment.regions import Partition, partition

__all__ = ["Partition", "partition"]
