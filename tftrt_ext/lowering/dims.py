"""Represent the sizes that are known only at run time as polynomials in a normal form.

Equal expressions compare equal, which is how the rules prove that a reshape is needless or that
a padding is the same for every input size. An expression with no unknown is a plain int.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


class Unknowns:
    """Hold the atoms of one graph, and what is known about them."""

    def __init__(self) -> None:
        self._atoms: dict[tuple[str, tuple[Any, ...]], Atom] = {}
        self.naturals: set[Expr] = set()
        """Expressions that cannot be negative, such as the sizes of tensors."""

    def atom(self, kind: str, *args: Any, natural: bool) -> Expr:
        fresh = Atom(kind, args, natural, len(self._atoms), self)
        return Expr({(self._atoms.setdefault((kind, args), fresh),): 1})


@dataclass(frozen=True, eq=False, repr=False)
class Atom:
    kind: str
    """"size" or "item" of (value, index); or "floordiv", "min", "max" or "broadcast" of sizes."""
    args: tuple[Any, ...]
    natural: bool
    serial: int
    owner: Unknowns


class Expr:
    """Represent a sum of products of atoms, with integer coefficients."""

    def __init__(self, terms: Mapping[tuple[Atom, ...], int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda t: [a.serial for a in t[0]]))
        self.owner = next(atoms[0].owner for atoms in terms if atoms)
        self._hash = hash(tuple(self.terms.items()))

    @property
    def atom(self) -> Atom | None:
        """Return the atom, if the expression is nothing else."""
        (atoms, factor), *rest = self.terms.items()
        return atoms[0] if not rest and factor == 1 and len(atoms) == 1 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __repr__(self) -> str:
        return "?"

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for atoms, factor in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return _normal(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: dict[tuple[Atom, ...], int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                atoms = tuple(sorted(left + right, key=lambda atom: atom.serial))
                terms[atoms] = terms.get(atoms, 0) + a * b
        return _normal(terms)

    def __radd__(self, other: Dim) -> Dim:
        return self + other

    def __rmul__(self, other: Dim) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other, self.owner)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self, self.owner)

    def __mod__(self, other: Dim) -> Dim:
        rest = self - self // other * other
        if isinstance(rest, Expr) and isinstance(other, int) and other > 0:
            self.owner.naturals.add(rest)
        return rest

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Expr


def terms_of(dim: Dim) -> Mapping[tuple[Atom, ...], int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def origins(dim: Dim) -> set[Atom]:
    """Return the sizes and items of tensors that it is computed from."""
    found: set[Atom] = set()
    pending = [dim]
    while pending:
        for atom in {atom for atoms in terms_of(pending.pop()) for atom in atoms} - found:
            found.add(atom)
            pending += () if atom.kind in ("size", "item") else atom.args
    return {atom for atom in found if atom.kind in ("size", "item")}


def sources(sizes: Iterable[Dim]) -> set[Any]:
    """Return the tensors that those origins belong to.

    A size that passed through floats is an item of a tensor, and shows nothing more of its past.
    """
    return {atom.args[0] for size in sizes for atom in origins(size)}


def _normal(terms: Mapping[tuple[Atom, ...], int]) -> Dim:
    kept = {atoms: factor for atoms, factor in terms.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _floordiv(a: Dim, b: Dim, owner: Unknowns) -> Dim:
    if a == 0 or a == b:
        return int(a == b)
    if isinstance(b, Expr) or b <= 0:
        return owner.atom("floordiv", a, b, natural=is_natural(a) and is_natural(b))
    # (b q + r) // b = q + r // b, and what is left has no negative coefficient.
    whole = _normal({atoms: factor // b for atoms, factor in terms_of(a).items()})
    rest = a - whole * b
    if isinstance(rest, Expr):
        whole += owner.atom("floordiv", rest, b, natural=is_natural(rest))
    if isinstance(whole, Expr) and is_natural(a):
        owner.naturals.add(whole)
    return whole


def is_natural(dim: Dim) -> bool:
    """Say whether a size is provably not negative."""
    if not isinstance(dim, Expr):
        return dim >= 0
    return dim in dim.owner.naturals or all(
        factor > 0 and all(atom.natural for atom in atoms) for atoms, factor in dim.terms.items()
    )


def _owner(*dims: Dim) -> Unknowns:
    return next(dim.owner for dim in dims if isinstance(dim, Expr))


def maximum(a: Dim, b: Dim) -> Dim:
    if is_natural(a - b) or is_natural(b - a):
        return a if is_natural(a - b) else b
    return _owner(a, b).atom("max", a, b, natural=is_natural(a) or is_natural(b))


def minimum(a: Dim, b: Dim) -> Dim:
    if is_natural(a - b) or is_natural(b - a):
        return b if is_natural(a - b) else a
    return _owner(a, b).atom("min", a, b, natural=is_natural(a) and is_natural(b))


def ceil_div(a: Dim, b: int) -> Dim:
    return (a + (b - 1)) // b


def or_rest(size: Dim, rest: Dim) -> Dim:
    """Return the size, or the rest if the size is -1."""
    return size if is_natural(size) else size - minimum(size, 0) * (rest + 1)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def quotient(above: Iterable[Dim], below: Iterable[Dim]) -> Dim:
    """Divide one product of sizes by another that is a factor of it."""
    top, bottom = list(above), []
    for dim in below:
        if dim in top:
            top.remove(dim)
        else:
            bottom.append(dim)
    whole, part = product(top), product(bottom)
    if isinstance(part, Expr) and len(part.terms) == 1:
        # Sizes that are merged hide their factors, such as the batch in batch * heads.
        ((atoms, factor),) = part.terms.items()
        terms = [(Counter(own), count) for own, count in terms_of(whole).items()]
        if all(own >= Counter(atoms) for own, _ in terms):
            rest = {tuple((own - Counter(atoms)).elements()): count for own, count in terms}
            return _normal(rest) // factor
    return whole // part


def broadcast(*shapes: tuple[Dim, ...]) -> tuple[Dim, ...]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(_broadcast(sizes) for sizes in zip(*padded, strict=True))


def broadcast_from(size: Dim) -> tuple[Any, ...]:
    """Return the sizes that were broadcast together to give this one, or else itself."""
    atom = size.atom if isinstance(size, Expr) else None
    return atom.args if atom and atom.kind == "broadcast" else (size,)


def _broadcast(sizes: tuple[Dim, ...]) -> Dim:
    members: set[Expr] = set()
    for size in sizes:
        if isinstance(size, Expr):
            members.update(broadcast_from(size))
        elif size != 1:
            return size
    if len(members) <= 1:
        return members.pop() if members else 1
    order = sorted(members, key=lambda e: [([a.serial for a in t], f) for t, f in e.terms.items()])
    return order[0].owner.atom("broadcast", *order, natural=True)
