"""`by_differences`: the derivative of one opaque call, measured by the checker's differences.

The call becomes one op. Its operands are the numbers in its arguments, those within objects too, and its outputs are
its results and the arrays that it writes to. It only ever runs on private plain copies of its arguments.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from autodiff import capture
from autodiff.capture import aliases
from autodiff.differences import estimate_slopes
from autodiff.tensor import escapes
from autodiff.tensor.parameters import Structure, flatten
from autodiff.tensor.tensor import unwrap, wrap
from gradients import Error, Traced, UnsupportedError
from gradients.custom import custom_op
from gradients.errors import user_site
from gradients.registry import Entry, add, name_of
from gradients.traced import Array, may_vary

_REMEMBERED = 512  # Points whose results are kept. The rows of a Jacobian take the same steps.


def _as_reals(arrays: Sequence[Array]) -> np.ndarray:
    """All entries as one real vector, with the two parts of a complex one side by side."""
    parts = [np.ravel(np.asarray(x, np.result_type(x, np.float32))) for x in arrays]
    return np.concatenate([np.ascontiguousarray(x).view(x.real.dtype) for x in parts] or [np.zeros(0)])


def _from_reals(vector: np.ndarray, likes: Sequence[Array]) -> list[Array]:
    arrays, start = [], 0
    for like in likes:
        size = like.size * (1 + (like.dtype.kind == "c"))
        part, start = vector[start : start + size].astype(like.real.dtype), start + size
        arrays.append(part.view(like.dtype).reshape(like.shape)[... if type(like) is np.ndarray else ()])
    return arrays


class _Call:
    """One call of `function`, as a function of its operands."""

    def __init__(self, function: Callable[..., Array], args: Array, kwargs: Array, rtol: float) -> None:
        self.name, self.rtol, self.site = name_of(function), rtol, user_site()
        owner = getattr(function, "__self__", None)
        self.function, self.structure = (
            function,
            Structure((args, kwargs, owner if hasattr(function, "__func__") else None)),
        )
        self.given = self.structure.leaves
        self.leaves = [aliases.current(x) for x in self.given]
        self.places = [at for at, x in enumerate(self.leaves) if isinstance(x, Traced) or _is_inexact_array(x)]
        self.is_array = [isinstance(self.leaves[at], np.ndarray) for at in self.places]
        self.operands = [unwrap(self.leaves[at]) for at in self.places]
        self.varying = [at for at, x in enumerate(self.operands) if may_vary(x) and x.dtype.kind in "fc"]
        self.written: list[int] | None = None
        self.rebuild_result: Callable[[Sequence[Array]], Array] = list

    def _run(self, operands: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The leaves of the result, and the operands as the function leaves them."""
        leaves = [x.copy() if type(x) is np.ndarray else x for x in self.leaves]
        for at, x, is_array in zip(self.places, operands, self.is_array):
            leaves[at] = np.array(x) if is_array else np.array(x)[()]
        arguments = args, kwargs, owner = self.structure.rebuild(leaves)
        function = self.function if owner is None else functools.partial(self.function.__func__, owner)  # type: ignore[attr-defined]
        result = function(*args, **kwargs)
        self._refuse_new_state(arguments, leaves)
        results, self.rebuild_result = flatten([result])
        return [np.asarray(y)[()] for y in results], [leaves[at] for at in self.places]

    def _refuse_new_state(self, arguments: Array, leaves: list[Array]) -> None:
        before, after = dict(zip(self.structure.paths, leaves)), Structure(arguments)
        for path, x in zip(after.paths, after.leaves):
            if path in before and x is not before[path] and not np.array_equal(x, before[path]):
                raise self._error(
                    f"{self.name} assigns to {path[-1]!r} in one of its arguments, and differences see only results.",
                    "wrap a function that calls it and returns what you need.",
                )

    def forward(self, *operands: Array) -> list[Array]:
        results, after = self._run(operands)
        if self.written is None:
            # A buffer may hold the results of an earlier call at this point already, so a write shows only nearby.
            nearby = [x * (1 + 1e-6) + 1e-9 if at in self.varying else x for at, x in enumerate(operands)]
            rebuild, pairs = self.rebuild_result, [(list(operands), after)]
            if any(self.is_array):
                pairs.append((nearby, self._run(nearby)[1]))
            changed = [[not np.array_equal(a, b, equal_nan=True) for a, b in zip(*pair)] for pair in pairs]
            self.written, self.rebuild_result = np.flatnonzero(np.any(changed, 0)).tolist(), rebuild
        return [*results, *[after[at] for at in self.written]]

    def _on_vector(
        self, operands: Sequence[Array], outs: Sequence[Array], seeds: Sequence[Array]
    ) -> tuple[Callable[..., Array], np.ndarray]:
        """The inexact outputs as a function of the varying operands, both as real vectors; and the point."""
        if any(isinstance(x, Traced) for x in (*operands, *seeds)):
            raise self._error(
                f"{self.name} is differentiated by differences, which give no second derivative.",
                "give it Python that computes the same with gradients.substitute, or a rule with gradients.register.",
            )
        varying = [operands[at] for at in self.varying]
        point = _as_reals(varying)

        @functools.lru_cache(_REMEMBERED)
        def at_bytes(key: bytes) -> np.ndarray:
            moved = dict(zip(self.varying, _from_reals(np.frombuffer(key, point.dtype), varying)))
            found = self.forward(*[moved.get(at, x) for at, x in enumerate(operands)])
            return _as_reals([y for y, out in zip(found, outs) if out.dtype.kind in "fc"])

        if not np.array_equal(at_bytes(point.tobytes()), _as_reals(_inexact(outs)), equal_nan=True):
            raise self._error(
                f"{self.name} gave other results when it was called again with the same arguments.",
                "wrap a function that takes all that it depends on as arguments, and that seeds its random draws.",
            )
        return lambda x: at_bytes(x.astype(point.dtype).tobytes()), point

    def _measured(self, f: Callable[[Array], Array], x: np.ndarray, size: float) -> tuple[np.ndarray, float]:
        """The gradient of `f`, whose terms add up to `size`, and the largest change of `f` that its errors allow."""
        slopes, errors = estimate_slopes(f, x, noise=float(np.finfo(x.dtype).eps) * size)
        return slopes, float(np.max(errors * np.where(x == 0, 1, np.abs(x)), initial=0))

    def _require_resolved(self, change: float, error: float, size: float) -> None:
        if not error <= self.rtol * change + 1e-5 * self.rtol * size:
            raise self._error(
                f"The differences of {self.name} are uncertain by {error / (change or 1):.1g} of its derivative, where "
                f"rtol={self.rtol:g} is allowed: it is noisy, or not smooth here.",
                "tighten its own tolerances, or give it Python that computes the same with gradients.substitute.",
            )

    def backward(self, gs: Sequence[Array], operands: Sequence[Array], outs: Sequence[Array]) -> list[Array]:
        f, point = self._on_vector(operands, outs, gs)
        weights = _as_reals([g for g, out in zip(gs, outs) if out.dtype.kind in "fc"])
        used, here = weights != 0, f(point)
        size = float(np.abs(weights[used]) @ np.abs(here[used]))
        slopes, error = self._measured(lambda x: weights[used] @ (f(x) - here)[used], point, size)
        self._require_resolved(np.max(np.abs(slopes) * np.where(point == 0, 1, np.abs(point)), initial=0), error, size)
        found = dict(zip(self.varying, _from_reals(slopes, [operands[at] for at in self.varying])))
        return [found.get(at) for at in range(len(operands))]

    def push(self, tangents: Sequence[Array], operands: Sequence[Array], outs: Sequence[Array]) -> list[Array]:
        f, point = self._on_vector(operands, outs, tangents)
        direction, here = _as_reals([tangents[at] for at in self.varying]), f(point)
        length = np.max(np.abs(direction) / np.where(point == 0, 1, np.abs(point)), initial=0) or 1.0

        def entry(at: int) -> Callable[[Array], Array]:
            return lambda t: f(point + t[0] / length * direction)[at]

        along = [self._measured(entry(at), np.zeros(1, point.dtype), abs(y)) for at, y in enumerate(here)]
        slopes, size = np.array([slope[0] for slope, _ in along]), np.max(np.abs(here), initial=0)
        self._require_resolved(
            np.max(np.abs(slopes), initial=0), np.max([error for _, error in along], initial=0), size
        )
        pushed = iter(_from_reals(length * slopes, _inexact(outs)))
        return [next(pushed) if out.dtype.kind in "fc" else None for out in outs]

    def _error(self, cause: str, fix: str) -> Error:
        return escapes.remember(UnsupportedError(cause, fix, self.site))

    def apply(self) -> Array:
        outputs = [wrap(y) for y in custom_op(self.name, self.forward, self.backward, self.push)(*self.operands)]
        count = len(outputs) - len(self.written or ())
        for at, new in zip(self.written or (), outputs[count:]):
            capture.call(operator.setitem, self.given[self.places[at]], Ellipsis, new)
        return self.rebuild_result(outputs[:count])[0]


def _is_inexact_array(x: object) -> bool:
    return type(x) is np.ndarray and x.dtype.kind in "fc"


def _inexact(values: Sequence[Array]) -> list[Array]:
    return [x for x in values if x.dtype.kind in "fc"]


def by_differences(f: Callable[..., Array], *, rtol: float = 1e-4) -> Callable[..., Array]:
    """`f`, whose code cannot be followed, with a derivative that is measured by finite differences.

    From now on `f` itself is differentiated this way wherever it is called, in a library too. That takes about 20 calls
    for each differentiated number in its arguments, and is refused if the measured error exceeds `rtol`.
    """
    if not callable(f):
        raise Error(f"by_differences got {f!r}, which cannot be called.", "pass the function itself.")

    def call(*args: Array, **kwargs: Array) -> Array:
        return _Call(f, args, kwargs, rtol).apply()

    add(Entry(f, name_of(f), call, "registered", handles=True, always=True), override=True)

    @functools.wraps(f)
    def differenced(*args: Array, **kwargs: Array) -> Array:
        return f(*args, **kwargs) if escapes.raised.get() is None else capture.call(f, *args, **kwargs)

    return differenced
