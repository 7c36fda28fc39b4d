"""The iterative solvers of `scipy.sparse.linalg`. Each is differentiated as the exact solution that it comes near."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from autodiff.solvers.attached import pinned, without_derivative
from autodiff.solvers.batches import SolverOp
from autodiff.solvers.calls import Call, plain, refuse, solver
from autodiff.solvers.implicit import LARGEST_DENSE, slack_for, solution
from autodiff.solvers.kernels import Callback, floats, value_of
from gradients import Spec, UnsupportedError
from gradients.base.arithmetic import cast, stop_gradient
from gradients.numpy_ops.linalg.matrices import conj
from gradients.scipy_ops.following import follow
from gradients.scipy_ops.sparse.eigen import eigenpairs
from gradients.scipy_ops.sparse.entries import Entries, inexact, product
from gradients.scipy_ops.sparse.solves import holds_tensor, joined, operator_entries, scaled_identity, solve
from gradients.traced import Array, is_complex, may_vary

_NEAR = 1e-2  # An iterate further than this from the solution does not have its derivative.
_PRECONDITIONERS = frozenset({"M", "M1", "M2"})
_MORE = "give it more iterations, a tighter tolerance or a preconditioner."

refuse(linalg.onenormest, fix="use scipy.sparse.linalg.norm(A, 1).")
if hasattr(linalg, "funm_multiply_krylov"):  # From SciPy 1.17 on.
    refuse(linalg.funm_multiply_krylov, fix="use expm_multiply, or scipy.linalg.funm on a dense matrix.")


def _entries(operand: Any, *others: Array) -> Entries:
    values, *places = operator_entries(operand)
    return inexact(Entries(value_of(values), *places), *others)


def _run(call: Call, **changes: Any) -> Any:
    """On the tape. The products of an operator are callbacks, as they may close over tensors."""
    operators = {name: x for name, x in call.given.items() if isinstance(x, linalg.LinearOperator)}
    for name, x in call.given.items():
        if name in operators:
            call.given[name] = [Callback(f, (), {}, False) for f in (x.matvec, x.rmatvec)]
        elif sparse.issparse(x) and x.format in ("lil", "dok"):
            call.given[name] = follow(x.tocsr)
        elif callable(x) and name not in ("callback", "rng"):
            call.given[name] = Callback(x, (), {}, False)

    def run(**arguments: Any) -> Any:
        plain_operators = {
            x: linalg.LinearOperator(op.shape, *arguments[x], dtype=op.dtype) for x, op in operators.items()
        }
        return call.function(**arguments | plain_operators | changes)

    return call.run(run)


def _staged_run(call: Call, matrix: Entries, b: Array, start: Array, reported: int) -> tuple[Array, Array]:
    """As one op: the iterate, and all that follows it in SciPy's result as one vector."""
    shape, skipped = call["A"].shape, {"A", "b", "x0", "callback", *_PRECONDITIONERS}
    options, has_start = {name: call.setting(name) for name in call.given.keys() - skipped}, call["x0"] is not None

    def evaluate(values: Any, rows: Any, columns: Any, b: Any, start: Any) -> tuple[Any, ...]:
        a = sparse.csr_array((values, (rows, columns)), shape)
        x, *report = call.function(a, b, x0=start if has_start else None, **options)
        return x.astype(b.dtype), np.hstack(report).real.astype(float)

    specs = Spec((shape[1],), b.dtype), Spec((reported,), np.dtype(float))
    return SolverOp(call.name, evaluate, specs)(*map(stop_gradient, [*matrix, b, start]))


def _when_traced(*functions: Any) -> Callable[[Callable[[Call], Any]], Any]:
    """Under `jit` every call reaches its entry, though it may hold nothing that is traced."""

    def declare(body: Callable[[Call], Any]) -> Any:
        return solver(*functions)(
            lambda call: (
                body(call)
                if not call.is_staged or any(map(holds_tensor, call.given.values()))
                else follow(call.function, **call.given)
            )
        )

    return declare


def _start(call: Call, like: Array) -> Array:
    given = call["x0"]
    is_given = given is not None and not isinstance(given, str)
    return cast(floats(given).reshape(-1), like.dtype) if is_given else np.zeros(call["A"].shape[1], like.dtype)


def _is_near(iterate: Array, exact: Array) -> Array:
    return np.linalg.norm(iterate - stop_gradient(exact)) <= _NEAR * np.linalg.norm(iterate)


@_when_traced(
    *(linalg.cg, linalg.cgs, linalg.bicg, linalg.bicgstab, linalg.gmres),
    *(linalg.lgmres, linalg.minres, linalg.gcrotmk, linalg.qmr, linalg.tfqmr),
)
def _square(call: Call) -> Any:
    a, b, shift = call["A"], floats(call["b"]).reshape(-1), floats(call.given.get("shift", 0.0))
    if isinstance(a, linalg.LinearOperator) and len(b) > LARGEST_DENSE and not call.is_staged:
        found, status = _run(call)
        times = Callback(a.matvec, (), {}, False)
        x = solution(call, call.name, lambda x, b, shift: times(x) - shift * x - b, found, slack_for(True), [b, shift])
        return x, status
    matrix = _entries(a, b)
    b = cast(b, matrix.values.dtype)
    exact = solve(joined(matrix, scaled_identity(-shift, len(b))) if "shift" in call.given else matrix, b)
    if not call.is_staged:
        found, status = _run(call)
    elif call["callback"] or any(call.given.get(name) is not None for name in _PRECONDITIONERS):
        if call["callback"] or call["maxiter"]:
            call.on_tape_only()
        return exact, 0  # A preconditioner changes only how soon this is reached.
    else:
        found, report = _staged_run(call, matrix, b, _start(call, b), 1)
        status = cast(report[0], np.int64)
    return call.if_converged(pinned(found, exact), (status == 0) | _is_near(found, exact), _MORE), status


@_when_traced(linalg.lsqr, linalg.lsmr)
def _least_squares(call: Call) -> Any:
    (height, width), b, damp = call["A"].shape, floats(call["b"]).reshape(-1), floats(call["damp"])
    matrix = _entries(call["A"], b)
    b, is_lsqr = cast(b, matrix.values.dtype), call.function is linalg.lsqr
    # The normal equations, with the residual as a second unknown so that they stay sparse and well conditioned.
    one, squared, start = b.dtype.type(1), cast(damp * damp, b.dtype), _start(call, b)
    first, second = (one, squared) if height >= width else (squared, one)
    system = joined(
        scaled_identity(first, height),
        scaled_identity(-second, width, height),
        Entries(matrix.values, matrix.rows, matrix.columns + height),
        Entries(conj(matrix.values), matrix.columns + height, matrix.rows),
    )
    # What is damped, or least if it is not determined, is the change from `x0`.
    exact = start + solve(system, np.append(b - product(matrix, start, height), np.zeros(width, b.dtype)))[height:]
    if call.is_staged:
        if may_vary(damp):
            call.on_tape_only()
        found, report = _staged_run(call, matrix, b, start, 8 + width if is_lsqr else 7)
        rest = [*cast(report[:2], np.int64), *report[2:8], *[report[8:]] * is_lsqr]
    else:
        found, *rest = _run(call)
    x = call.if_converged(pinned(found, exact), _is_near(found, exact), "tighten atol and btol, or raise damp.")
    residual, size = np.linalg.norm(b - product(matrix, x, height)), np.linalg.norm(x - start)
    damped = np.hypot(residual, damp * size)
    formulas = {2: residual, 3: damped, 7: size} if is_lsqr else {2: damped, 6: np.linalg.norm(x)}
    fields = list(call.fields(rest, x))
    for at, formula in formulas.items():
        fields[at] = pinned(floats(rest[at]), formula)
    return x, *fields


def _symmetric_pairs(call: Call, values: np.ndarray, vectors: np.ndarray, a: Entries, mass: Entries) -> list[Array]:
    if is_complex(a.values) or is_complex(vectors):
        raise UnsupportedError(f"{call.name} has a rule only for real problems.", "use scipy.linalg on a dense matrix.")
    images, weighted = (product(x._replace(values=plain(x.values)), vectors, len(vectors)) for x in (a, mass))
    typical = np.abs(values) * np.linalg.norm(weighted, axis=0) + 1e-6 * np.max(
        np.abs(plain(a.values))
    ) * np.linalg.norm(vectors, axis=0)
    has_converged = np.all(np.linalg.norm(images - values * weighted, axis=0) <= _NEAR * typical)
    return [call.if_converged(x, has_converged, _MORE) for x in eigenpairs(values, vectors, *a, *mass)]


@solver(linalg.lobpcg)
def _lobpcg(call: Call) -> Any:
    call.on_tape_only()
    size = len(call["X"])
    if call["Y"] is not None:
        raise UnsupportedError("lobpcg has no rule with constraints Y.", "ask for more eigenpairs, and drop the first.")

    def as_entries(x: Any) -> Entries:
        if x is None:
            return scaled_identity(np.float64(1), size)
        return _entries(Callback(x, (), {}, False)(np.eye(size)) if callable(x) and not hasattr(x, "shape") else x)

    a, mass = as_entries(call["A"]), as_entries(call["B"])
    values, vectors, *history = _run(call)
    pairs = _symmetric_pairs(call, values, vectors, a, mass)
    return *pairs, *call.fields(history, pairs[0])


@solver(linalg.svds)
def _svds(call: Call) -> Any:
    """Singular triplets are the eigenpairs of `[[0, A], [A.T, 0]]`."""
    call.on_tape_only()
    (height, width), a, wanted = call["A"].shape, _entries(call["A"]), call["return_singular_vectors"]
    u, values, vh = _run(call, return_singular_vectors=True)
    both = joined(Entries(a.values, a.rows, a.columns + height), Entries(a.values, a.columns + height, a.rows))
    identity = scaled_identity(a.values.dtype.type(1), height + width)
    values, vectors = _symmetric_pairs(call, values, np.concatenate([u, vh.T]) * 0.5**0.5, both, identity)
    values = call.if_converged(values, np.all(plain(values) > 1e-14 * np.max(plain(values))), "ask for a smaller k.")
    u, vh = pinned(u, vectors[:height] * 2**0.5), pinned(vh, vectors[height:].T * 2**0.5)
    return (None if wanted == "vh" else u, values, None if wanted == "u" else vh) if wanted else values


@solver(linalg.eigs)
def _eigs(call: Call) -> Any:
    """ARPACK leaves the phase of a vector to chance, so only the values have derivatives."""
    call.on_tape_only()
    size, a, wanted = call["A"].shape[0], _entries(call["A"]), call["return_eigenvectors"]
    mass = scaled_identity(np.float64(1), size) if call["M"] is None else _entries(call["M"])
    given = dict(call.given)
    alone = None if wanted else _run(call)  # They may come in another order.
    call.given = given
    values, vectors = _run(call, return_eigenvectors=True)

    def residual(z: Array, normal: Array, of_a: Array, of_mass: Array) -> Array:
        image, weighted = (product(x._replace(values=y), z[1:], size) for x, y in ((a, of_a), (mass, of_mass)))
        return np.append(image - z[0] * weighted, normal @ z[1:] - 1)

    def followed(value: complex) -> Array:
        vector = vectors[:, np.argmin(np.abs(values - value))]
        extras = [vector.conj() / np.vdot(vector, vector), a.values, mass.values]
        return solution(call, call.name, residual, np.append(value, vector), slack_for(True), extras)[0]

    found = np.stack(list(map(followed, values if alone is None else alone)))
    return (found, without_derivative(vectors, found, solver=call.name)) if wanted else found
