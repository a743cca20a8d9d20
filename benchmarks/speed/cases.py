"""A model under one kind of traffic: its requests, and where its files lie."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from benchmarks import library

SHORT_LIST = (
    *("efficientnet", "convnext", "detector", "resnet50:largest"),
    *(f"hf_{model}:mixed" for model in ("bert", "minilm", "mpnet")),
    *("hf_albert", "hf_mpnet", "hf_deberta", "hub_llama", "hf_wav2vec2"),
    *(f"{model}:largest" for model in ("hf_bert", "hub_vit", *library.FLAX)),
)
"""Those with the longest builds come first."""
MODELS = (*library.NAMES, *library.FLAX)
NAMES = (
    *(f"{model}{kind}" for model in MODELS for kind in ("", ":smallest", ":largest")),
    *(f"{model}:mixed" for model in library.ENCODERS),
    *(f"{model}:mixed" for model in library.NAMES if "images" in library.specs(model)),
)

_MOST_ROWS, _LONGEST = 32, 256
_MEDIAN_TOKENS, _SPREAD = 30, 0.6
"""Texts have log-normal lengths, with this median and this deviation of their logarithm."""
_OWN_SHAPES = {
    **dict.fromkeys(("lstm", "tf_keras_lstm"), ((1,), (32,))),
    "ranker": ((32,), (2048,)),
    "hub_llama": ((1, 32), (4, 1024)),
    **dict.fromkeys(("hf_albert", "hf_mpnet", "hf_deberta"), ((8, 64), (32, 128))),
    "hf_wav2vec2": ((8,),),
    **dict.fromkeys(("convnext", "efficientnet", "detector"), ((32,),)),
    library.GENERATOR: ((1, 72), (8, 72)),  # 64 new tokens.
}
_STREAM = 48
_VOCABULARY = 3000
"""A real one would cost every process memory, and add no work to a request."""


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    work: str
    layers: int = library.FULL.layers
    small: bool = False

    @property
    def model(self):
        return self.name.partition(":")[0]

    @property
    def kind(self):
        return self.name.removeprefix(self.model)

    @property
    def is_mixed(self):
        return self.kind == ":mixed"

    @property
    def size(self):
        return library.TINY if self.small else library.Size(self.layers, vocabulary=_VOCABULARY)

    @property
    def source(self):
        return Path(self.work, f"{self.model}-{'small' if self.small else self.layers}")

    def path(self, artifact):
        return Path(f"{self.source}{self.kind.replace(':', '-')}.{artifact}")

    def workloads(self):
        """For each row of the table, its requests."""
        if self.is_mixed:
            padded = {"padded": self._stream(seed=1, is_padded=True)} if self._is_text() else {}
            return {"mixed": self._stream(seed=1), **padded}
        shapes = self._fixed() + ([] if self.kind else self._unseen())
        return {"x".join(map(str, shape)): self._requests([shape], seed=1000) for shape in shapes}

    def sample(self):
        """What a conversion sees: other values than are timed, and another draw of a stream."""
        return self._stream(seed=0) if self.is_mixed else self._requests(self._fixed(), seed=0)

    def bucketed(self, batch):
        """A stream's request as a peer takes it, which is compiled for each power of two."""
        if not self.is_mixed:
            return batch
        rows, length, *_ = (1 << (n - 1).bit_length() for n in next(iter(batch.values())).shape)
        sizes = {0: rows, 1: max(length, 32)} if self._is_text() else {0: rows}
        return {
            name: np.pad(x, [(0, sizes.get(axis, n) - n) for axis, n in enumerate(x.shape)])
            for name, x in batch.items()
        }

    def encode(self):
        return json.dumps(dataclasses.astuple(self))

    def _fixed(self):
        shapes = self._usual()
        return {":smallest": shapes[:1], ":largest": shapes[-1:]}.get(self.kind, shapes)

    def _usual(self):
        if self.model in _OWN_SHAPES:
            return self._scaled(_OWN_SHAPES[self.model])
        if self._is_text():
            return self._scaled([(1, 32), (8, 64), (32, 128)])
        return self._scaled([(1,), (32,)])

    def _unseen(self):
        """Shapes that are timed, though the conversion did not see them."""
        if self._is_text() and self.model != library.GENERATOR:
            return self._scaled([(2, 700) if self.model == "hub_llama" else (16, 100)])
        return [] if self.small or self.model == library.GENERATOR else [(5,)]

    def _stream(self, seed, is_padded=False):
        """Batches of log-uniform sizes. Texts are padded to the longest, or to a fixed length."""
        random, batches = np.random.default_rng(seed), []
        for index, rows in enumerate((_MOST_ROWS + 1) ** random.random(_STREAM)):
            ((rows,),) = self._scaled([(int(rows),)])
            lengths = random.lognormal(np.log(_MEDIAN_TOKENS), _SPREAD, (rows, 1))
            lengths = lengths.clip(2, _LONGEST).astype(int)
            width = _LONGEST if is_padded else lengths.max()
            (batch,) = self._requests([(rows, width)], seed * _STREAM + index)
            mask = (np.arange(width) < lengths).astype("int32")
            batches.append(batch | {"mask": mask} if self._is_text() else batch)
        return batches

    def _is_text(self):
        return "ids" in library.specs(self.model)

    def _scaled(self, shapes):
        return [(min(count, 2) if self.small else count, *rest) for count, *rest in shapes]

    def _requests(self, shapes, seed):
        return [
            library.request(self.model, self.size, *shape, seed=seed + index)
            for index, shape in enumerate(shapes)
        ]
