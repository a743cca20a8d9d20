"""What a step is written with: the values so far, seeded choices, and weights."""

from __future__ import annotations

import collections
import random
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

FLOAT, INT, BOOL = ("float32",), ("int32", "int64"), ("bool",)
NUMBER = FLOAT + INT
ANY = (*NUMBER, *BOOL, "uint8", "float16")

Kind = collections.namedtuple("Kind", "draw dtypes ranks is_exact")
KINDS = collections.defaultdict(list)
"""By family."""


def step(family, dtypes=FLOAT, ranks=range(6), *, exact=False):
    """Registers `draw(d, x)`, which returns a function of x and of each `d.operand()`.

    An `exact` step gives the same bits on every backend.
    """

    def register(draw):
        KINDS[family].append(Kind(draw, dtypes, ranks, exact))
        return draw

    return register


class Unfit(Exception):
    """The step does not suit its operand. Another is drawn."""


def need(condition):
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Value:
    samples: list
    """What it is for the smaller and the larger of the requests that the model is built on."""

    def __post_init__(self):
        low, high = (tuple(sample.shape) for sample in self.samples)
        self.dtype, self.rank, self.least = self.samples[0].dtype.name, len(low), low
        self.shape = tuple(a if a == b else None for a, b in zip(low, high, strict=True))

    @property
    def width(self):
        need(self.rank and self.shape[-1] and self.shape[-1] <= 64)
        return self.shape[-1]


def extremes(dtype):
    info = np.iinfo(dtype)
    wide = [2**31, -(2**31) - 1, 2**53 + 1] if dtype == "int64" else []
    return [info.min, info.max, info.min + 1, info.max - 1, 2**24 + 1, 46341, -1, 0, 1, *wide]


class Draw:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numpy = np.random.default_rng(self.random.getrandbits(64))
        self.values, self.variables = [], []
        self.operands, self.choices = [], []

    def pick(self, *options):
        index = self.random.randrange(len(options))
        option = options[index]
        name = getattr(option, "__name__", None) or repr(option)
        self.choices.append(f"#{index}" if name.startswith("<") else name)
        return option

    def chance(self, share=0.5):
        self.choices.append(str(result := self.random.random() < share))
        return result

    def number(self, low, high):
        return self.pick(*range(low, high + 1))

    def axis(self, x, extra=0):
        return self.number(-x.rank - extra, x.rank + extra - 1)

    def axes(self, x):
        chosen = self.random.sample(range(x.rank), self.random.randint(0, x.rank))
        return self.pick([axis - x.rank * self.random.randrange(2) for axis in chosen])

    def order(self, x):
        return self.pick(self.random.sample(range(x.rank), x.rank))

    def miss(self, *ways):
        """One way in which a pattern differs from the one that is recognised, or none."""
        return self.pick(*ways) if self.chance(0.65) else None

    def operand(self, suits):
        fitting = [value for value in self.values if suits(value)]
        need(fitting)
        self.operands.append(self.random.choice(fitting))
        return self.operands[-1]

    def stored(self, array):
        """A function that reads the array: from a constant, or from a variable."""
        if self.random.random() < 0.5 or array.dtype not in (np.float32, np.int64):
            return lambda: tf.constant(array)
        self.variables.append(variable := tf.Variable(array))
        return variable.read_value

    def weights(self, *shape, around=0.0):
        spread = 0.2 if around else np.prod(shape[:-1]) ** -0.5
        return self.stored(np.array(around + self.numpy.standard_normal(shape) * spread, "float32"))

    def constant(self, x):
        """One that broadcasts against x, and may add an axis."""
        sizes = [self.random.choice([size or 1, 1]) for size in (2, *x.shape)]
        shape = self.pick(sizes[self.random.randint(self.random.random() > 0.1, x.rank + 1) :])
        if x.dtype in FLOAT:
            among = self.pick(None, None, [0], [1], [-1, 0.5, 2], [0, 1], [-3, 6])
            if among is None:
                return self.weights(*shape, around=1.0)
        elif x.dtype in INT:
            among = self.pick([1, 2, 3, 7], [-5, -1, 2], [0, 1], extremes(x.dtype))
        else:
            among = [0, 1] if x.dtype == "bool" else [0, 1, 3, 255]
        return self.stored(np.array(self.numpy.choice(np.array(among, x.dtype), shape), x.dtype))

    def beside(self, x, operation):
        """`operation` of x and either a constant or an earlier value, in either order."""
        turn = self.pick(1, -1)
        if self.chance():
            other = self.constant(x)
            return lambda x: operation(*(x, other())[::turn])
        self.operand(lambda y: y.dtype == x.dtype and _broadcasts(x, y))
        return lambda x, y: operation(*(x, y)[::turn])


def is_variable(stored):
    return hasattr(stored, "__self__")


def _broadcasts(x, y):
    pairs = zip(x.samples, y.samples, strict=True)
    sizes = (zip(a.shape[::-1], b.shape[::-1], strict=False) for a, b in pairs)
    return all(1 in pair or pair[0] == pair[1] for each in sizes for pair in each)
