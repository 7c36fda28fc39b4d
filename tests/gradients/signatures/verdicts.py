"""Holding one call against the plain call: its errors, results, writes, views and slope."""

import warnings

import numpy as np

import autodiff as ad
from gradients.traced import map_nested

from .calls import Varied, leaves
from .variations import UNKNOWN, is_rough

RIGHT, REFUSED, INVALID = "right", "refused", "invalid"


class Mismatch(AssertionError):
    pass


def _is_number(x):
    return isinstance(x, (np.ndarray, np.number, np.bool_, int, float, complex)) and np.result_type(x).kind in "biufc"


def _kind(x):
    dtype = np.result_type(x)
    return (dtype.name if isinstance(x, np.ndarray) else f"{dtype.name} scalar") if dtype.kind in "fc" else "whole"


def _observe(call, values, arguments, shapes):
    """Every number that a program could see after the call: the results, the arguments, and the latter again once
    the results have been written to, which shows a view."""
    supply = iter(values)

    def fill(x):
        x = next(supply) if type(x) is Varied else x
        return x.copy("K") if isinstance(x, np.ndarray) else x

    args, kwargs = map_nested(fill, arguments)
    if isinstance(kwargs.get("out"), str):
        kwargs["out"] = np.zeros_like(call.function(*args, **(kwargs | {"out": None})))
    result = call.function(*args, **kwargs)
    results = [x for x in leaves(tuple(result) if isinstance(result, tuple) else result) if _is_number(x)]
    arrays = [x for x in leaves((args, kwargs)) if isinstance(x, np.ndarray) and x.dtype.kind in "fc" and x.ndim]
    shapes[:] = [(np.shape(x), _kind(x)) for x in results]
    seen = [np.array(x, complex).reshape(-1) for x in (*results, *arrays)]
    for x in results:
        if isinstance(x, np.ndarray) and x.ndim and x.dtype.kind in "fc" and x.flags.writeable:
            x[...] = 0
    return [np.zeros(0, complex), *seen, *[np.array(x, complex).reshape(-1) for x in arrays]]


class Trial:
    def __init__(self, call):
        self.call, self.arguments = call, (call.args, call.kwargs)
        self.point = [x.value for x in leaves(self.arguments) if type(x) is Varied]
        self.shapes = []
        self.parts = _observe(call, self.point, self.arguments, self.shapes)
        self.plain = np.concatenate(self.parts)
        kinds = [
            *map(np.result_type, self.point),
            *[np.dtype(kind.split()[0]) for _, kind in self.shapes if kind != "whole"],
        ]
        self.single = any(np.finfo(kind).bits < 64 for kind in kinds)
        rng = np.random.default_rng(0)
        self.direction = [np.where(np.isfinite(x), x, 0) * rng.uniform(-1, 1, np.shape(x)) for x in self.point]
        # Each result is judged on its own scale.
        sizes = [np.abs(x[np.isfinite(x)]).max(initial=0) or 1.0 for x in self.parts]
        self.scale = np.repeat(np.maximum(sizes, 1e-290), [x.size for x in self.parts])
        self.finite = np.isfinite(self.plain)
        self.weights = (rng.normal(size=self.plain.size) + 1j * rng.normal(size=self.plain.size)) / self.scale

    def loss(self, values, arguments, shapes):
        seen = np.concatenate(_observe(self.call, values, arguments, shapes))
        if seen.shape != self.plain.shape:
            raise Mismatch(f"results {shapes}, plain {self.shapes}")
        return np.sum(np.real(np.where(self.finite, seen, 0) * self.weights)), seen

    def moved(self, step):
        values = []
        for x, direction in zip(self.point, self.direction):
            values.append(np.array(x, order="K"))
            values[-1] += step * direction
        return self.loss(
            [y if isinstance(x, np.ndarray) else type(x)(y) for x, y in zip(self.point, values)], self.arguments, []
        )

    def noise(self):
        """How far each number moves when the arguments do by a few roundings."""
        try:
            return np.nan_to_num(np.abs(self.moved(1e-6 if self.single else 1e-14)[1] - self.plain), nan=np.inf)
        except Exception:
            return 0

    def slope(self):
        """By differences of the plain function. None if that has a kink, an edge or too much noise here."""
        try:
            middle, values = self.moved(0)[0], [self.moved(step)[0] for step in (1e-4, -1e-4, 1e-5, -1e-5)]
        except Exception:
            return None
        coarse, fine = (values[0] - values[1]) / 2e-4, (values[2] - values[3]) / 2e-5
        bend = (values[2] + values[3] - 2 * middle) / 1e-5
        return fine if abs(coarse - fine) < 1e-5 * (1 + abs(fine)) and abs(bend) < 2e-4 * (1 + abs(fine)) else None

    def _are_both_undefined(self, seen):
        """Whether a sum with infinite terms is infinite or NaN depends on its order. `isfinite` may not."""
        return ~np.isfinite(seen) & ~self.finite & (np.isnan(seen) | np.isnan(self.plain) | (seen.imag != 0))

    def judge(self, compiled):
        shapes = []
        both = ad.value_and_grad(lambda values, arguments: self.loss(values, arguments, shapes), has_aux=True)
        (_, seen), gradients = _run(both, self.point, self.arguments, compiled)
        if shapes != self.shapes:
            raise Mismatch(f"results {shapes}, plain {self.shapes}")
        same = (seen == self.plain) | self._are_both_undefined(seen)
        same |= np.abs(seen - self.plain) <= (1e-4 if self.single else 1e-8) * self.scale
        if not same.all() and not (same := same | (np.abs(seen - self.plain) < 10 * self.noise())).all():
            at = np.argmin(same)
            raise Mismatch(f"number {at} of {[x.size for x in self.parts[1:]]} is {seen[at]}, plain {self.plain[at]}")
        if not self.single and not is_rough(self.call) and (slope := self.slope()) is not None:
            found = sum(np.sum(np.real(np.where(v == 0, 0, np.conj(g) * v))) for g, v in zip(gradients, self.direction))
            if not abs(found - slope) <= 3e-4 * (1 + abs(slope)):
                raise Mismatch(f"slope {found}, differences {slope}")


def _run(function, point, arguments, compiled):
    if not compiled:
        return function(point, arguments)
    # As arguments, the options are traced like any variable of a user's.
    numbers = [x for x in leaves(arguments) if _is_number(x)]

    def staged(point, numbers):
        supply = iter(numbers)
        return function(point, map_nested(lambda x: next(supply) if _is_number(x) else x, arguments))

    return ad.jit(staged)(point, numbers)


def _judge_failure(call, error, compiled):
    """An error that depends on the numbers may be caught by a program, and an unknown word must not be ignored."""
    arguments = call.args, call.kwargs
    is_due = call.change.startswith(("NaN", "infinity", "minus", "negated", "a zero", "reversed"))
    if not (is_due or any(x is UNKNOWN for x in leaves(arguments)) and not compiled):
        return INVALID

    def loss(values, arguments):
        return np.sum(np.real(np.concatenate(_observe(call, values, arguments, []))))

    try:
        _run(ad.value_and_grad(loss), [x.value for x in leaves(arguments) if type(x) is Varied], arguments, compiled)
    except ad.NaNGradientError:
        pass
    except ad.Error:
        return REFUSED
    except Exception as ours:
        if isinstance(ours, type(error)):
            return RIGHT
        raise Mismatch(f"raises {ours!r}, plain {error!r}") from ours
    raise Mismatch(f"no error, plain {error!r}")


def judge(call, compiled=False, refusals=None):
    """`RIGHT`, `REFUSED`, or `INVALID` for a call that is no use. Anything else raises."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            with warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning):
                trial = Trial(call)
        except Exception as error:
            return _judge_failure(call, error, compiled)
        if not trial.point:
            return INVALID
        try:
            trial.judge(compiled)
        except ad.Error as error:
            if refusals is not None:
                refusals.append(f"{call}: {error.cause}")
            return REFUSED
        return RIGHT
