"""One model under one workload: its requests, and where its files lie."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import models

_MIXED_REQUESTS = 48


@dataclass(frozen=True)
class Case:
    folder: Path
    model: str
    workload: str
    small: bool
    level: int

    @property
    def source(self):
        return self.folder / f"{self.model}{'-small' * self.small}"

    @property
    def timing_cache(self):
        """One for each model: TensorRT 8.6 cannot read back what a transformer adds to it."""
        return Path(f"{self.source}.timings")

    @property
    def calibration_cache(self):
        return Path(f"{self.source}.calibration")

    @property
    def onnx(self):
        return Path(f"{self.source}.onnx")

    @property
    def is_mixed(self):
        return self.workload == "mixed"

    @property
    def conversions(self):
        """Each converted model's precision and profile strategy, by its name as a contender."""
        found = {"ours-fp16": ("FP16", "Range"), "ours-int8": ("INT8", "Range")}
        if self.is_mixed and self.model == "bert_base":
            found["ours-fp16-traffic"] = "FP16", "Traffic"
            found["ours-fp16-optimal"] = "FP16", "Optimal"
        return found

    def path(self, artifact):
        return Path(f"{self.source}-{self.workload}-O{self.level}-{artifact}")

    def network(self):
        return models.build(self.model, small=self.small)

    def batches(self):
        return [dict(np.load(file)) for file in sorted(self.path("requests").iterdir())]

    def make_batches(self, network):
        """Mixed: batches of 1 to 32 images, or 8 texts of 16 to 512 tokens, most of them short."""
        if not self.is_mixed:
            return [network.batch(int(self.workload))]
        random = np.random.default_rng(0)
        if "images" in network.signature:
            return [network.batch(n) for n in random.choice([1, 2, 4, 8, 16, 32], _MIXED_REQUESTS)]
        lengths = self._lengths(network)
        shares = [0.3, 0.3, 0.15, 0.1, 0.1, 0.05]
        drawn = [*lengths, *random.choice(lengths, _MIXED_REQUESTS - len(lengths), p=shares)]
        return [network.batch(8, int(length)) for length in random.permutation(drawn)]

    def make_calibration_batches(self, network):
        """No workload has batches of these sizes, so none has these values."""
        if "images" in network.signature:
            return [network.batch(5), network.batch(6)]
        return [network.batch(5, length) for length in self._lengths(network)]

    def _lengths(self, network):
        longest = network.sizes[2] if self.small else 512
        return [max(part * longest // 32, 2) for part in (1, 2, 3, 4, 8, 32)]
