"""A model under one kind of traffic: its requests, and where its files lie."""

import dataclasses
import json
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks import library

SHORT_LIST = (
    *("hf_bert:mixed", "hub_vit:mixed", "resnet50:smallest"),
    *("hf_bert", "hub_gpt2", "hub_vit", "hub_bert"),
)
"""Those with the longest builds come first."""
NAMES = tuple(f"{model}{kind}" for model in library.NAMES for kind in ("", ":mixed", ":smallest"))

# The commonest first, and more of them than a conversion has engines.
_MIXED_TEXTS = [(1, 32), (1, 64), (4, 32), (4, 64), (1, 16), (1, 128), (16, 64), (4, 128)]
_MIXED_TEXTS += [(16, 128), (16, 32), (4, 16), (16, 16)]
_MIXED_IMAGES = [(count,) for count in (1, 2, 4, 8, 3, 16, 32, 6, 12, 24)]
_OWN_SHAPES = {
    **dict.fromkeys(("lstm", "tf_keras_lstm"), ((1,), (32,))),
    "ranker": ((32,), (2048,)),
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
        return self.name.endswith(":mixed")

    @property
    def size(self):
        return library.TINY if self.small else library.Size(self.layers, vocabulary=_VOCABULARY)

    @property
    def source(self):
        return Path(self.work, f"{self.model}-{'small' if self.small else self.layers}")

    def path(self, artifact):
        return Path(f"{self.source}{self.kind.replace(':', '-')}.{artifact}")

    def shapes(self):
        """For each row of the table, the shapes of its requests: a batch size, and any length."""
        if self.is_mixed:
            return {"mixed": self._draw(seed=1)}
        return {"x".join(map(str, shape)): [shape] for shape in self._fixed()}

    def workloads(self):
        return {key: self._requests(shapes, seed=1000) for key, shapes in self.shapes().items()}

    def sample(self):
        """What a conversion sees: other values than are timed, and another draw of a stream."""
        return self._requests(self._draw(seed=0) if self.is_mixed else self._fixed(), seed=0)

    def encode(self):
        return json.dumps(dataclasses.astuple(self))

    def _fixed(self):
        return self._usual()[: 1 if self.kind == ":smallest" else None]

    def _usual(self):
        if self.model in _OWN_SHAPES:
            return self._scaled(_OWN_SHAPES[self.model])
        if self._is_text():
            return self._scaled([(1, 32), (8, 64), (32, 128)])
        return self._scaled([(1,), (32 if self.model in library.TRANSFORMERS else 128,)])

    def _draw(self, seed):
        """By Zipf's law."""
        shapes = self._scaled(_MIXED_TEXTS if self._is_text() else _MIXED_IMAGES)
        shares = 1 / np.arange(1, len(shapes) + 1)
        drawn = np.random.default_rng(seed).choice(len(shapes), _STREAM, p=shares / shares.sum())
        return [shapes[index] for index in drawn]

    def _is_text(self):
        return "ids" in library.specs(self.model)

    def _scaled(self, shapes):
        return [(min(count, 2) if self.small else count, *rest) for count, *rest in shapes]

    def _requests(self, shapes, seed):
        return [
            library.request(self.model, self.size, *shape, seed=seed + index)
            for index, shape in enumerate(shapes)
        ]


def add_arguments(parser):
    """For a command that goes on from the work folder of this one."""
    parser.add_argument("work", type=os.path.abspath, help="the work folder of benchmarks.speed")
    parser.add_argument("--layers", type=int, default=library.FULL.layers, help="as given there")
    parser.add_argument("--small", action="store_true", help="as given there")


def converted_case(name, options):
    case = Case(name, options.work, options.layers, options.small)
    if not case.path("ours-fp16").exists():
        sys.exit(f"{case.path('ours-fp16')} is missing. Run benchmarks.speed with --cases {name}.")
    return case
