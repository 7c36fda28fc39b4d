"""The ops of the table as terms, by family and name. Whatever is not here, or raises `NoKernel`, is called back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autodiff.compiler.front import (
    fourier,
    indexing,
    least_squares,
    matrices,
    signals,
    sorting,
    spectra,
    views,
    windows,
)
from autodiff.compiler.front.algebra import apply, cumulate, keep_axes, position_of_extreme, reduce
from autodiff.compiler.front.callbacks import result_specs
from autodiff.compiler.front.complexes import elementwise
from autodiff.compiler.front.products import contract
from autodiff.compiler.front.reals import NoKernel, both, greater, less, trigamma
from autodiff.compiler.front.sparse_sums import sparse_sum
from autodiff.compiler.front.values import Pair, Tentative, Value, bilinear, convert, each, parts
from autodiff.graph.node import Node, as_operand
from autodiff.tape.partials.axes import contraction_labels

Operand = Callable[..., Any]  # `operand(node)` is its value, and `operand(node, dtype)` that value converted
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum", "any": "add", "all": "multiply"}
POSITIONS = {"argmax": "maximum", "argmin": "minimum"}
RUNNING = {"cumsum": "add", "cumprod": "multiply"}
MATRIX: dict[str, tuple[Callable[..., Any], set[str]]] = {
    "solve": (matrices.solve, set()),
    "inv": (matrices.inv, set()),
    "det": (matrices.det, set()),
    "cofactors": (matrices.cofactors, set()),
    "slogdet": (matrices.slogdet, set()),
    "cholesky": (matrices.cholesky, set()),
    "pinv": (least_squares.pinv, {"cutoff"}),
    "lstsq": (least_squares.lstsq, {"cutoff"}),
    "eigh": (spectra.eigh, {"lower"}),
    "svd": (spectra.svd, {"full"}),
    "solve_triangular": (matrices.solve_triangular, {"lower", "unit_diagonal"}),
}


def _elementwise(node: Node, operand: Operand) -> Value | Tentative:
    name = node.op.name
    if name in ("stop_gradient", "kink", "astype"):
        return each(lambda part: views.broadcast(part, node.shape), operand(node.inputs[0], node.dtype))
    if node.params or node.op.multiple:
        raise NoKernel
    dtypes = node.op.dtypes(*map(as_operand, node.inputs))  # type: ignore[attr-defined]
    operands = [operand(x, dtype) for x, dtype in zip(node.inputs, dtypes)]
    if name == "_zeta" and node.dtype.kind == "f" and views.uniform(operands[0]) == 2:  # the slope of digamma
        x = views.broadcast(operands[1], node.shape)
        return Tentative([trigamma(x)], reduce("bitwise_and", both(greater(x, 0), less(x, np.inf))))
    result = elementwise(name, operands)
    return each(lambda part: views.broadcast(part, node.shape), convert(result, node.dtype))


def _index_map(node: Node, operand: Operand) -> Value:
    name, params = node.op.name, node.params
    if name in ("concatenate", "stack"):
        join = views.concatenate if name == "concatenate" else views.stack
        return each(lambda *pieces: join(pieces, params["axis"]), *(operand(x, node.dtype) for x in node.inputs))
    x = operand(node.inputs[0], node.dtype)
    if name in ("reshape", "broadcast_to"):
        return each(partial(views.reshape if name == "reshape" else views.broadcast, shape=node.shape), x)
    if name == "transpose":
        return each(partial(views.transpose, order=[axis % len(node.shape) for axis in params["axes"]]), x)
    if name == "roll":
        return each(partial(views.roll, **params), x)
    if name not in ("gather", "update", "scatter_add") or any(entry is False for entry in params["key"]):
        raise NoKernel
    indices = [operand(index) for index in node.inputs[1 if name == "gather" else 2 :]]
    selection = indexing.select(x.shape, params["key"], indices)
    if name == "gather":
        return each(partial(indexing.gather, selection=selection), x)
    write = partial(indexing.write, selection=selection, accumulate=name == "scatter_add")
    return each(write, x, operand(node.inputs[1], node.dtype))


def _window(node: Node, operand: Operand) -> Value:
    x, reads = operand(node.inputs[0], node.dtype), node.op.name == "read_window"
    selection, masks = windows.select(x.shape, node.params["key"], [*map(operand, node.inputs[1 if reads else 2 :])])
    if not reads:
        write = partial(indexing.write, selection=selection, accumulate=node.op.name == "add_window")
        return each(write, x, operand(node.inputs[1], node.dtype))
    found = each(partial(indexing.gather, selection=selection), x)
    for mask in masks:
        found = each(lambda part, mask=mask: apply("where", mask, part, 0), found)
    return found


def _reduction(node: Node, operand: Operand) -> Value:
    name, axes = node.op.name, node.params["axis"]
    x = operand(node.inputs[0]) if name in POSITIONS else operand(node.inputs[0], node.dtype)
    if isinstance(x, Pair) and name != "sum":
        raise NoKernel
    if name in POSITIONS:
        result: Value = position_of_extreme(POSITIONS[name], x, axes[0])
    elif name == "sum":
        result = each(lambda part: sparse_sum(part, axes), x)
    elif name in REDUCTIONS:
        result = each(lambda part: reduce(REDUCTIONS[name], part, axes), x)
    else:
        raise NoKernel
    return each(lambda part: keep_axes(part, axes, parts(x)[0]), result) if node.params["keepdims"] else result


def _along_axis(node: Node, operand: Operand) -> Value | Tentative:
    name = node.op.name
    if name in ("fft", "rfft", "irfft"):
        real = np.finfo(node.dtype).dtype
        x = operand(node.inputs[0], np.result_type(real, 1j) if node.inputs[0].dtype.kind == "c" else real)
        return fourier.transform(x, node.op.evaluate, name, node.shape, **node.params)
    if name == "argsort" and node.inputs[0].dtype.kind != "c":
        order, distinct = sorting.short_order(operand(node.inputs[0]), node.params["axis"])
        # Only NumPy knows the order in which its unstable sort leaves ties.
        return order if node.params["kind"] in ("stable", "mergesort") else Tentative([order], distinct)
    if name == "recurrence" and node.dtype.kind == "f":
        factors, terms = (views.broadcast(operand(x, node.dtype), node.shape) for x in node.inputs)
        return cumulate("add", terms, node.params["axis"], factors)
    if name not in RUNNING or (node.dtype.kind == "c" and name != "cumsum"):
        raise NoKernel
    return each(lambda part: cumulate(RUNNING[name], part, node.params["axis"]), operand(node.inputs[0], node.dtype))


def _contraction(node: Node, operand: Operand) -> Value:
    if node.op.name not in ("matmul", "einsum"):
        raise NoKernel
    x, y = (operand(x, node.dtype) for x in node.inputs)
    labels = contraction_labels([x.shape, y.shape], node.params)
    return bilinear(lambda p, q: contract(p, q, *labels), x, y)


def _matrix(node: Node, operand: Operand) -> Any:
    function, known = MATRIX.get(node.op.name, (None, set()))
    if function is None or not known.issuperset(node.params):
        raise NoKernel
    dtypes = [spec.dtype for spec in result_specs(node)]
    # numpy.linalg works in double precision, whatever it is given.
    working = dtypes[0] if function is matrices.solve_triangular else np.result_type(*dtypes, np.float64)
    found = function(*(operand(x, working) for x in node.inputs), **node.params)
    if isinstance(found, Tentative):
        return found._replace(results=[*map(convert, found.results, dtypes)])
    return [*map(convert, found, dtypes)] if node.op.multiple else convert(found, dtypes[0])


def _opaque(node: Node, operand: Operand) -> Any:
    kernel, first = node.op.kernel, node.inputs[0] if node.inputs else node
    if kernel in MATRIX:
        return _matrix(node, operand)
    if kernel == "nonzero" and first.shape and first.dtype == np.bool_:
        return indexing.nonzero(operand(first), node.params["size"])
    if kernel == "searchsorted" and len(first.shape) == 1 and node.params.keys() == {"side"}:
        dtype = np.result_type(*(x.dtype for x in node.inputs))
        if dtype.kind != "c":
            return sorting.search_sorted(operand(first, dtype), operand(node.inputs[1], dtype), node.params["side"])
    if kernel == "correlate":
        return bilinear(signals.correlate, *(operand(x, node.dtype) for x in node.inputs))
    if kernel == "convolution" and node.dtype.kind in "fc":
        return bilinear(partial(signals.convolve, **node.params), *(operand(x, node.dtype) for x in node.inputs))
    raise NoKernel


FAMILIES: dict[str, Callable[[Node, Operand], Any]] = {
    "elementwise": _elementwise,
    "index_map": _index_map,
    "window": _window,
    "reduction": _reduction,
    "along_axis": _along_axis,
    "contraction": _contraction,
    "matrix": _matrix,
    "opaque": _opaque,
}
