"""Nests whose terms are zero wherever a stored mask is false. Their loops jump from one true entry to the next."""

from __future__ import annotations

from typing import NamedTuple

from autodiff.compiler.middle.expressions import Expr, variables_of
from autodiff.compiler.middle.program import Nest
from autodiff.compiler.middle.rows import stride_along


class Gate(NamedTuple):
    """The load of the mask, and the loop along which it is contiguous."""

    mask: Expr
    along: Expr


def mask_of(value: Expr) -> Expr | None:
    if value.op == "where" and value.args[0].op == "rarely":
        return value.args[0].args[0]
    if value.op == "add" and (first := mask_of(value.args[0])) is not None and first is mask_of(value.args[1]):
        return first
    return None


def gate_of(nest: Nest) -> Gate | None:
    mask = mask_of(nest.statements[0].value) if nest.statements[0].combine == "add" else None
    if mask is None or mask.op != "load" or mask in nest.forward or nest.limited or nest.ordered:
        return None
    for each in nest.statements:
        if each.combine != "add" or mask_of(each.value) is not mask or mask.variables <= variables_of(each.at):
            return None
    if any(arg.op != "variable" for arg in mask.args):
        return None
    address = mask.data[0].address(mask.data[1])
    return next((Gate(mask, x) for x in nest.variables if stride_along(address, x) == 1), None)
