"""`einsum`, reduced to diagonals, sums and contractions of two operands."""

from __future__ import annotations

import math
import operator
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.indexing import strided_view
from gradients.base.reductions import total
from gradients.base.shapes import reshape, transpose
from gradients.declare import composite
from gradients.families import Contraction
from gradients.op import Flags
from gradients.traced import Array, Spec

Labels = tuple[str, str, str]
LETTERS = string.ascii_uppercase + string.ascii_lowercase
_WORTH_BLAS = 4096  # Multiplications, below which rearranging for BLAS costs more than it saves.


def _sizes(x: Any, y: Any, labels: Labels) -> dict[str, int]:
    return dict(zip(labels[0] + labels[1], x.shape + y.shape))


def _evaluate(x: np.ndarray, y: np.ndarray, labels: Labels) -> Any:
    left, right, out = labels
    sizes = _sizes(x, y, labels)
    batch = [label for label in out if label in left and label in right]
    rows, columns = ([label for label in out if label not in other] for other in (right, left))
    inner = [label for label in left if label not in out]
    if not inner or not (rows or columns) or math.prod(sizes.values()) < _WORTH_BLAS:
        return np.einsum(f"{left},{right}->{out}", x, y)

    def grouped(array: np.ndarray, own: str, *groups: list[str]) -> np.ndarray:
        axes = [own.index(label) for group in groups for label in group]
        return array.transpose(axes).reshape([math.prod(map(sizes.__getitem__, group)) for group in groups])

    order = batch + rows + columns
    product = grouped(x, left, batch, rows, inner) @ grouped(y, right, batch, inner, columns)
    return product.reshape([sizes[label] for label in order]).transpose([order.index(label) for label in out])


def _infer(x: Any, y: Any, labels: Labels) -> Spec:
    return Spec(tuple(map(_sizes(x, y, labels).__getitem__, labels[2])), np.promote_types(x.dtype, y.dtype))


def _batch(operands: Sequence[Any], mapped: Flags, size: int, labels: Labels) -> Array:
    new = next(letter for letter in LETTERS if letter not in "".join(labels))
    return einsum(*operands, labels=(new * mapped[0] + labels[0], new * mapped[1] + labels[1], new + labels[2]))


einsum: Contraction = Contraction(
    "einsum",
    _evaluate,
    lambda g, _x, y, *, labels: einsum(g, y, labels=(labels[2], labels[1], labels[0])),
    lambda g, x, _y, *, labels: einsum(x, g, labels=(labels[0], labels[2], labels[1])),
    infer=_infer,
    batch=_batch,
)


def _parse(arguments: Sequence[Any]) -> tuple[list[Array], list[str], str]:
    """The operands, their labels and the result's, with each ellipsis spelt out."""
    if isinstance(arguments[0], str):
        subscripts, operands = arguments[0].replace(" ", ""), arguments[1:]
    else:
        lists = [*arguments[1::2], *arguments[len(arguments) // 2 * 2 :]]
        spelt = ["".join("..." if at is Ellipsis else LETTERS[operator.index(at)] for at in axes) for axes in lists]
        operands = arguments[: len(arguments) // 2 * 2 : 2]
        subscripts = "->".join([",".join(spelt[: len(operands)]), *spelt[len(operands) :]])
    arrays = [as_array(x) for x in operands]
    # NumPy judges the subscripts, on operands of one entry.
    np.einsum(subscripts, *[np.ones((1,) * x.ndim) for x in arrays])
    inputs, explicit, output = subscripts.partition("->")
    terms = inputs.split(",")
    hidden = [x.ndim - len(term) + 3 if "..." in term else 0 for x, term in zip(arrays, terms)]
    spare = "".join(letter for letter in LETTERS if letter not in subscripts)[: max(hidden)]
    if not explicit:
        output = "..." + "".join(label for label in LETTERS if inputs.count(label) == 1)
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    return arrays, terms, output.replace("...", spare)


def _simplify(x: Array, term: str, sizes: dict[str, int]) -> tuple[Array, str]:
    """`x` without its repeated labels, and without the axes of length one that others stretch."""
    unique = "".join(dict.fromkeys(term))
    if unique != term:
        subscripts = f"{term}->{unique}"
        x = strided_view(x, lambda whole: np.einsum(subscripts, whole))
    if any(size not in (1, sizes[label]) for label, size in zip(unique, x.shape)):
        raise ValueError(f"einsum: an operand of shape {x.shape} does not fit the others")
    kept = "".join(label for label, size in zip(unique, x.shape) if size == sizes[label])
    return (x if kept == unique else reshape(x, shape=tuple(sizes[label] for label in kept))), kept


def _sum_unwanted(x: Array, term: str, wanted: str) -> tuple[Array, str]:
    axis = tuple(at for at, label in enumerate(term) if label not in wanted)
    return (total(x, axis=axis, keepdims=False) if axis else x), "".join(label for label in term if label in wanted)


def _sample(f: Any, draw: Any) -> Any:
    subscripts = draw.pick("ij,jk", "kij,nkj->nki", "iij,j->i", "...i,...i", "ij,jk,kl->il", "ij->j", "i,j", "ij,k->")
    terms = subscripts.partition("->")[0].replace("...", "ab").split(",")
    return f(subscripts, *[draw.array([2 + ord(label) % 2 for label in term], complex=True) for term in terms])


@composite(np.einsum, handles=True, sample=_sample)
def contract(*arguments: Any, dtype: Any = None, optimize: Any = False, order: str = "K", casting: str = "") -> Array:
    arrays, terms, output = _parse(arguments)
    sizes: dict[str, int] = {}
    for x, term in zip(arrays, terms):
        sizes.update({label: size for label, size in zip(term, x.shape) if sizes.get(label, 1) == 1})
    pending = [_simplify(x if dtype is None else cast(x, dtype), term, sizes) for x, term in zip(arrays, terms)]

    def joined(first: int, second: int) -> str:
        later = output + "".join(term for at, (_, term) in enumerate(pending) if at not in (first, second))
        return "".join(label for label in dict.fromkeys(pending[first][1] + pending[second][1]) if label in later)

    while len(pending) > 1:
        pairs = [(first, second) for second in range(len(pending)) for first in range(second)]
        first, second = min(pairs, key=lambda pair: math.prod(map(sizes.__getitem__, joined(*pair))))
        result = output if len(pending) == 2 else joined(first, second)
        (y, right), (x, left) = pending.pop(second), pending.pop(first)
        (x, left), (y, right) = _sum_unwanted(x, left, right + result), _sum_unwanted(y, right, left + result)
        pending.append((einsum(x, y, labels=(left, right, result)), result))
    x, term = _sum_unwanted(*pending[0], output)
    return x if term == output else transpose(x, axes=tuple(map(term.index, output)))
