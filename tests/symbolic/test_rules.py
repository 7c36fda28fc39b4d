"""SymPy as a second judge: it differentiates each op's value, and the result must be what the op's rule says."""

import numpy as np
import pytest
import sympy as sp
from scipy import special

import autodiff as ad
import gradients
from autodiff.symbolic.formulas import FORMULAS
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.value import Layer
from gradients.families import Elementwise
from gradients.sampling import sample_case

DIGITS, POINTS, SEEDS = 50, 3, 12
NO_CLOSED_FORM = {"betainc": (0, 1), "betaincc": (0, 1), "gammainc": (0,), "gammaincc": (0,), "kv": (0,), "kve": (0,)}
NO_CLOSED_FORM |= dict.fromkeys(["_zeta", "hankel1", "hankel2", "hyp0f1", "iv", "ive", "jv", "yv"], (0,))
NO_CLOSED_FORM |= {"eval_gegenbauer": (1,), "eval_genlaguerre": (1,), "eval_jacobi": (1, 2), "lpmv": (1,)}
NO_CLOSED_FORM |= {"hyp1f1": (0, 1), "hyp2f1": (0, 1, 2)}
"""The operands whose rules are numerical methods in double precision. Finite differences check those."""
SERIES = {
    "sinc": lambda x: abs(x) < 0.25,
    "exprel": lambda x: abs(x) < 0.4,
    "spence": lambda x: abs(x - 1) < 0.1,
    "sici_si": lambda x: abs(x) < 0.5,
    "shichi_shi": lambda x: abs(x) < 0.5,
    "boxcox": lambda x, power: abs(power * np.log(x)) < 0.4,
    "boxcox1p": lambda x, power: abs(power * np.log1p(x)) < 0.4,
    "inv_boxcox": lambda y, power: abs(np.log1p(power * y)) < 0.4,
    "inv_boxcox1p": lambda y, power: abs(np.log1p(power * y)) < 0.4,
}
"""Where the closed form would cancel, these rules are truncated series, which promise double precision and no more."""


class Spy(Layer):
    """A value that lists the ops on it, with one entry of each operand and whether that operand varies."""

    level = 1
    shape = property(lambda self: self.data.shape)

    def __init__(self, data, calls):
        self.data, self.calls = data, calls

    def concrete(self):
        return self.data

    def apply(self, op, operands, params):
        values = [x.data if type(x) is Spy else x for x in operands]
        if op.family == "elementwise" and op.differentiable:
            self.calls.append(
                (
                    op,
                    [np.ravel(x)[len(self.calls) % np.size(x)].item() for x in values],
                    [type(x) is Spy for x in operands],
                )
            )
        out = op(*values, **params)
        return Spy(out, self.calls) if not op.multiple and out.dtype.kind in "fc" else out


def sampled_calls():
    """For each elementwise op, operands from its domain: those that it gets in the samples of the table."""
    found = {}
    for entry in gradients.table().values():
        if not entry.sample or not (isinstance(entry.op, Elementwise) or entry.name.startswith("scipy.special")):
            continue
        calls = []
        for seed in range(SEEDS):
            function, point = sample_case(entry, seed)
            function(*[Tensor(Spy(x[()], calls)) for x in point])
        for op, *call in calls:
            if op.name in FORMULAS and (op is entry.op or op.name not in DIRECT):
                found.setdefault(op, []).append(call)
    return found


DIRECT = {entry.op.name for entry in gradients.table().values() if entry.op and entry.sample}
CALLS = sampled_calls()
for inverse in (special.inv_boxcox, special.inv_boxcox1p):  # Only a corner of their domain lies outside the series.
    CALLS[gradients.lookup(inverse).op].append([[-0.45, 0.9], [True, True]])


def gaps(op, entries, varies):
    """The relative gap between the rule and SymPy, for each operand that varies."""
    is_symbol = [flag or x != int(x) for x, flag in zip(entries, varies)]
    symbols = {at: sp.Symbol(f"x{at}", real=True) for at, flag in enumerate(is_symbol) if flag}
    point = {symbol: sp.Float(entries[at], DIGITS + 30) for at, symbol in symbols.items()}

    def f(*xs):
        given = dict(zip(symbols, xs))
        return op(*[given.get(at, x) for at, x in enumerate(entries)])

    def at_point(expression):
        return expression.xreplace(point).evalf(DIGITS + 5)

    value = ad.to_sympy(f, *point)
    assert complex(value.xreplace(point)) == pytest.approx(op(*entries), rel=1e-10)
    # SymPy leaves the derivative of a step unevaluated, so each step is held at its value here.
    value = value.replace(sp.Mod, lambda x, y: x - y * sp.floor(x / y))
    value = value.xreplace({step: step.xreplace(point) for step in value.atoms(sp.floor, sp.sign)})
    value = value.replace(sp.Heaviside, lambda x, tie: sp.Piecewise((0, x < 0), (1, x > 0), (tie, True)))
    for argnum, (at, symbol) in enumerate(symbols.items()):
        if not varies[at] or at in NO_CLOSED_FORM.get(op.name, ()):
            continue
        theirs = at_point(value.diff(symbol))
        for part, expected in zip(
            (np.real, np.imag), theirs.as_real_imag() if np.iscomplexobj(op(*entries)) else [theirs]
        ):
            rule = ad.to_sympy(ad.grad(lambda *xs, part=part: part(f(*xs)), argnum), *point)
            yield abs(at_point(rule) - expected) / (abs(expected) or 1)


@pytest.mark.parametrize("op", CALLS, ids=lambda op: op.name)
def test_rule_equals_sympys_derivative(op):
    is_series = SERIES.get(op.name, lambda *_: False)
    closed = [call for call in CALLS[op] if not is_series(*call[0])]
    assert max(gap for call in closed[:POINTS] for gap in gaps(op, *call)) < 10.0**-DIGITS
    for call in [call for call in CALLS[op] if is_series(*call[0])][:POINTS]:
        assert max(gaps(op, *call)) < np.finfo(float).eps


def test_every_rule_with_a_formula_is_judged():
    ops = [entry.op for entry in gradients.table().values() if isinstance(entry.op, Elementwise)]
    assert {op.name for op in ops if op.differentiable and op.name in FORMULAS} <= {op.name for op in CALLS}


def test_a_rule_that_is_wrong_in_the_fifteenth_digit_is_caught():
    planted = Elementwise("sin", np.sin, lambda x, out: np.cos(x) * (1 + 1e-15))
    assert max(gaps(planted, [0.5], [True])) > 10.0**-DIGITS
