"""Running a graph on arrays of SymPy expressions. Ops that only move entries run as they do on numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from autodiff.graph.function import Function
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node
from autodiff.symbolic.formulas import FORMULAS, ON_TRUTHS, as_number, as_truth, number, where
from gradients import UnsupportedError
from gradients.base.indexing import gather

_LARGEST_TIDIED = 80


def expressions(x: Any) -> np.ndarray:
    """`x`, which holds numbers or expressions, as an array of expressions."""
    array = np.asarray(x) if not isinstance(x, sp.Basic) else np.array([x], object).reshape(())
    return array if array.dtype == object else _each(number, [array[()] if array.shape else array])


def _each(function: Callable[..., Any], operands: Sequence[Any]) -> np.ndarray:
    arrays = np.broadcast_arrays(*operands)
    result = np.empty(arrays[0].shape, object)
    for at in np.ndindex(result.shape):
        result[at] = function(*[x[at] for x in arrays])
    return result


def interpret(function: Function, values: Sequence[Any]) -> list[np.ndarray]:
    known: dict[Node, Any] = dict(zip(function.inputs, values, strict=True))
    for node in function.nodes:
        inputs = [known[x] for x in node.inputs]
        if node.op is constant or node.op is output:
            known[node] = expressions(node.op.evaluate(*inputs, **node.params))
            continue
        run = _BY_NAME.get(node.op.name) or _BY_FAMILY.get(node.op.family, _refuse)
        result = run(node, *inputs, **node.params)
        known[node] = result if node.op.multiple else expressions(result)
    return [known[y] for y in function.outputs]


def _refuse(node: Node, *_: Any, **__: Any) -> Any:
    raise UnsupportedError(
        f"{node.op.name} has no formula in SymPy here.",
        "convert the parts before and after it, or write it with ops that have one.",
        node.site,
    )


def _elementwise(node: Node, *operands: np.ndarray) -> np.ndarray:
    name = node.op.name
    on_truths = name.startswith("logical") or all(x.dtype == bool for x in (node, *node.inputs))
    if on_truths and name in ON_TRUTHS:
        return _each(lambda *xs: ON_TRUTHS[name](*map(as_truth, xs)), operands)
    if name not in FORMULAS:
        _refuse(node)
    if name not in ("where", "kink", "stop_gradient"):
        operands = tuple(map(_numbers, operands))
    result = _each(FORMULAS[name], operands)
    return _each(_tidied, [result]) if name in ("divide", "where") else result


def _numbers(x: np.ndarray) -> np.ndarray:
    return _each(as_number, [x])


def _tidied(formula: Any) -> Any:
    """Rules keep their digits with one formula for each range of an operand. Where both are equal, one is enough."""
    conditions = {choice.args[0].cond for choice in formula.atoms(sp.Piecewise)}
    if len(conditions) != 1 or not formula.has(sp.exp) or sp.count_ops(formula) > _LARGEST_TIDIED:
        return formula
    (condition,) = conditions
    first, second = (formula.xreplace({condition: truth}) for truth in (sp.true, sp.false))
    return first if sp.cancel(sp.expand_power_exp((first - second).rewrite(sp.tanh, sp.exp))) == 0 else formula


def _astype(node: Node, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return _each(as_truth, [x])
    rounds = dtype.kind in "iu" and node.inputs[0].dtype.kind == "f"
    return _each(FORMULAS["trunc"] if rounds else as_number, [x])


def _indices(node: Node, arrays: Sequence[np.ndarray]) -> list[Any]:
    if not all(x.is_Integer for array in arrays for x in array.flat):
        _refuse(node)
    return [array.astype(np.intp)[()] for array in arrays]


def _moved(node: Node, *operands: np.ndarray, **params: Any) -> Any:
    """Only the positions of the entries are moved, so that NumPy never looks into an expression."""
    data = {"gather": 1, "update": 2}.get(node.op.name, len(operands))
    entries = np.concatenate([x.ravel() for x in operands[:data]])
    ends = np.cumsum([x.size for x in operands[:data]])
    positions = [np.arange(end - x.size, end).reshape(x.shape) for x, end in zip(operands, ends)]
    result = expressions(entries[node.op.evaluate(*positions, *_indices(node, operands[data:]), **params)])
    return result if node.dtype == bool else _numbers(result)


def _scatter_add(node: Node, x: np.ndarray, values: np.ndarray, *indices: np.ndarray, key: Any) -> np.ndarray:
    places = gather.evaluate(np.arange(x.size).reshape(x.shape), *_indices(node, indices), key=key)
    add, total = sp.Or if node.dtype == bool else sp.Add, x.flatten()
    for place, value in zip(np.ravel(places), np.broadcast_to(values, np.shape(places)).flat):
        total[place] = add(total[place], value)
    return total.reshape(x.shape)


_REDUCTIONS = {"sum": sp.Add, "prod": sp.Mul, "max": sp.Max, "min": sp.Min, "any": sp.Or, "all": sp.And}
_REDUCTIONS["norm"] = lambda *xs: sp.sqrt(sp.Add(*[abs(x) ** 2 if not x.is_real else x**2 for x in xs]))


def _reduce(node: Node, x: np.ndarray, axis: tuple[int, ...], keepdims: bool) -> np.ndarray:
    combine = _REDUCTIONS.get(node.op.name) or _refuse(node)
    if node.dtype == bool:
        combine, x = sp.Or if node.op.name in ("any", "max") else sp.And, _each(as_truth, [x])
    else:
        x = _numbers(x)
    lanes = np.moveaxis(x, axis, range(-len(axis), 0)).reshape(node.size, x.size // max(node.size, 1))
    return np.array([combine(*lane) for lane in lanes], object).reshape(node.shape)


def _per_matrix(formula: Callable[..., Any]) -> Callable[..., Any]:
    def run(node: Node, *operands: np.ndarray) -> Any:
        batch = np.broadcast_shapes(*[x.shape[:-2] for x in operands])
        stacks = [np.broadcast_to(x, batch + x.shape[-2:]) for x in operands]
        results = [formula(*[sp.Matrix(x[at].tolist()) for x in stacks]) for at in np.ndindex(batch)]
        return np.array([y.tolist() if y.is_Matrix else y for y in results], object).reshape(node.shape or batch)

    return run


def _determinant(a: sp.Matrix) -> Any:
    return a.det(method="berkowitz")  # It never divides, so no pivot has to be told from zero.


def _inverse(a: sp.Matrix) -> sp.Matrix:
    return a.adjugate() / _determinant(a)


def _slogdet(node: Node, a: np.ndarray) -> list[np.ndarray]:
    determinants = _per_matrix(_determinant)(node, a)
    return [_each(sp.sign, [determinants]), _each(lambda x: sp.log(abs(x)), [determinants])]


def _scan(node: Node, *operands: Any, body: Function, carries: int, sequences: int, length: int, reverse: bool) -> Any:
    state, arrays, fixed = operands[:carries], operands[carries : carries + sequences], operands[carries + sequences :]
    stacks = [np.empty((length, *y.shape), object) for y in body.outputs[carries:]]
    for time in reversed(range(length)) if reverse else range(length):
        results = interpret(body, [*state, *[x[time, ...] for x in arrays], *fixed])
        state = tuple(results[:carries])
        for rows, row in zip(stacks, results[carries:]):
            rows[time, ...] = row
    return *state, *stacks


def _while_loop(node: Node, *operands: Any, test: Function, body: Function, carries: int) -> Sequence[Any]:
    state, fixed = list(operands[:carries]), operands[carries:]
    while (holds := interpret(test, [*state, *fixed])[0].item()) is sp.true:
        state = interpret(body, [*state, *fixed])
    return state if holds is sp.false else _refuse(node)


def _cond(node: Node, predicate: np.ndarray, *operands: Any, if_true: Function, if_false: Function) -> Any:
    return [
        _each(where, [predicate, *pair]) for pair in zip(interpret(if_true, operands), interpret(if_false, operands))
    ]


def _product(node: Node, x: np.ndarray, y: np.ndarray, labels: Sequence[str] | None = None) -> Any:
    multiply = np.matmul if labels is None else functools.partial(np.einsum, "{},{}->{}".format(*labels))
    result = _each(sp.sympify, [np.asarray(multiply(_numbers(x), _numbers(y)), object)])
    return _each(as_truth, [result]) if node.dtype == bool else result


_BY_FAMILY: dict[str, Callable[..., Any]] = {
    "elementwise": lambda node, *operands, **params: _refuse(node) if params else _elementwise(node, *operands),
    "index_map": _moved,
    "reduction": _reduce,
    "contraction": _product,
}
_BY_NAME: dict[str, Callable[..., Any]] = {
    "astype": _astype,
    "scatter_add": _scatter_add,
    "cumsum": lambda node, x, axis: np.cumsum(_numbers(x), axis),
    "cumprod": lambda node, x, axis: np.cumprod(_numbers(x), axis),
    "det": _per_matrix(_determinant),
    "cofactors": _per_matrix(sp.Matrix.cofactor_matrix),
    "inv": _per_matrix(_inverse),
    "solve": _per_matrix(lambda a, b: _inverse(a) * b),
    "solve_vector": _per_matrix(lambda a, b: _inverse(a) * b),
    "slogdet": _slogdet,
    "scan": _scan,
    "while_loop": _while_loop,
    "cond": _cond,
}
