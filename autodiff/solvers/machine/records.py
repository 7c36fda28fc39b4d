"""The memory that Python and the loops share, and the few operations on it that all the loops use."""

from __future__ import annotations

from autodiff.compiler.native.assembler import INT32, IrValue, IrVariable, at_least, at_most, where
from autodiff.solvers.machine.language import (
    Doubles,
    Entries,
    Indices,
    Leave,
    Vector,
    View,
    combine,
    copy,
    is_set,
    local,
    real,
    record,
    repeat,
    squares,
    subroutine,
)

RUNNING, FINISHED, FAILED, PAUSED = range(4)
MOST_TERMS = 8
"""The coefficients of the longest interpolant, which is DOP853's."""


@record
class Callee:
    """`entry(argument)` reads the solver's `time`, `state` and `vector`, fills `result`, and returns 0."""

    entry: Doubles
    argument: Doubles
    result: Doubles
    size: int


@record
class Path:
    """A solution. Between two of `times` it is a polynomial in the fraction of that step that has passed."""

    times: Doubles
    coefficients: Doubles  # Indexed by step, power and entry.
    steps: int
    terms: int
    size: int
    direction: float
    current: int  # The step whose polynomial is in use.


@record
class Band:
    """A Jacobian's nonzeros, and LU factors. With the unknowns in `order`, (i, j) is at `i * stride + j + offset`."""

    size: int
    below: int
    above: int
    stride: int
    offset: int
    storage: int
    order: Indices
    nonzeros: int
    picks: Indices  # Where each nonzero is in the result of `jacobian`.
    places: Indices
    sign: float
    values: Doubles
    factors: Doubles  # A real matrix, then the two parts of a complex one.
    pivots: Indices
    scratch: Doubles

    # For an estimate by differences. Columns of one colour share no row, and the nonzeros are sorted by colour.
    columns: Indices
    colours: Indices
    colour_count: int
    colour_starts: Indices
    estimates: Doubles


@record
class Tableau:
    """An explicit Runge-Kutta method. Each array has rows of `total` weights, one for each stage."""

    stages: int  # Those of a step. The last is at the new point.
    total: int  # With those that only the interpolant needs.
    nodes: Doubles
    weights: Doubles
    errors: Doubles
    estimates: int
    interpolant: Doubles


@record
class Samples:
    """Points of a quadrature that wait for `integrand` to sum them all at once, and the `total` of what it gave."""

    integrand: Callee
    capacity: int
    count: int
    times: Doubles
    states: Doubles
    weights: Doubles
    total: Doubles


@record
class Solver:
    """One run of a loop."""

    # What the callees read. If `path` has steps, it gives `state`; `trial` is where a stepper puts its own unknowns.
    time: Doubles
    state: Doubles
    vector: Doubles
    trial: Doubles
    rate: Callee
    jacobian: Callee
    events: Callee
    failure: int  # What a callee returned, if not 0.
    culprit: Doubles  # The `argument` of that callee.
    path: Path
    band: Band
    tableau: Tableau
    samples: Samples

    # The problem. Entries after the first `active` are integrals, which `rate` does not read.
    size: int
    active: int
    is_derivative: int
    end: float
    direction: float
    max_step: float
    rtol: Doubles
    atol: Doubles
    newton_tolerance: float
    order: int  # Of the error estimate.

    # The progress.
    status: int
    budget: int
    t: float
    y: Doubles
    f: Doubles
    h: float  # The length proposed for the next step.
    taken: float  # The last step, with its sign.
    work: Doubles
    rejected: int
    nfev: int
    njev: int
    nlu: int

    # The implicit methods.
    has_factors: int
    factored_step: float
    is_jacobian_current: int
    equal_steps: int
    iterations: int
    convergence: float
    earlier_h: float
    earlier_error: float

    # What a driver goes through, and what it fills.
    stops: Doubles
    rows: Indices
    position: int
    count: int
    table: Doubles
    adds_rows: int
    is_stale: int
    peaks: Doubles
    output: Path
    capacity: int
    found: int
    tolerance: float
    origin: float


PROGRESS = [name for name, kind in vars(Solver)["kinds"].items() if kind in (int, float)]
"""The fields that, with the arrays, say how far a run has got."""


@subroutine
def seek(path: View, t: IrValue) -> None:
    """Make current the step that holds `t`. At a boundary that is the earlier one."""
    function, times, direction = path.function, path.times, path.direction
    low, high = IrVariable(path.steps.like(0)), IrVariable(path.steps - 1)
    with repeat(function) as leave:
        leave(low.get() >= high.get())
        middle = (low.get() + high.get()) >> 1
        is_later = (t - times[middle + 1]) * direction > 0
        low.set(where(is_later, middle + 1, low.get()))
        high.set(where(is_later, high.get(), middle))
    path.current = low.get()


def interpolate(path: View, t: IrValue, out: Vector, slope: bool = False) -> None:
    """The current polynomial at `t`, or its slope."""
    start, size = path.times[path.current], path.size
    length = path.times[path.current + 1] - start
    fraction, powers = (t - start) / length, [t.like(1)]
    for _ in range(MOST_TERMS - 1):
        powers.append(powers[-1] * fraction)
    weights = [0.0, *[x * (at + 1) / length for at, x in enumerate(powers[:-1])]] if slope else powers
    coefficients = path.coefficients.after(path.current * path.terms * size)
    combine(out, local(path.function, weights), coefficients, path.terms, size, size)


@subroutine
def invoke(solver: View, callee: View, t: IrValue) -> None:
    function = solver.function
    solver.time[0] = t
    with function.when(solver.path.steps > 0):
        interpolate(solver.path, t, solver.state)
    with function.when(solver.failure.equals(0)):
        solver.culprit = argument = callee.argument.pointer
        solver.failure = function.call(INT32, callee.entry.pointer.name, argument).cast("sext", "i64")


@subroutine
def evaluate(solver: View, t: IrValue, out: Vector) -> None:
    """The rates at `t` and `solver.trial`."""
    invoke(solver, solver.rate, t)
    copy(out, solver.rate.result, solver.rate.size)
    solver.nfev += 1


def evaluate_at(solver: View, t: IrValue, unknowns: Entries, out: Vector) -> None:
    solver.trial.set(unknowns, solver.active)
    evaluate(solver, t, out)


@subroutine
def scaled_norm(solver: View, x: Vector, scale: Vector, size: IrValue) -> IrValue:
    """SciPy's root mean square. For derivatives it is the maximum, so that no entry's error hides among others."""
    total, largest = squares(x / scale, size)
    return where(is_set(solver.is_derivative), largest + total * 0.0, total / real(size)).intrinsic("sqrt")


def spacing(t: IrValue) -> IrValue:
    return (abs(t).to_bits() + 1).to_float() - abs(t)


def limited_step(solver: View) -> IrValue:
    return at_least(at_most(solver.h, solver.max_step), spacing(solver.t) * 10)


def next_time(solver: View, give_up: Leave) -> IrValue:
    """Where a step of length `h` ends. A derivative divides the way to its next stop evenly."""
    t, h = solver.t, solver.h
    is_stuck = ~(h >= spacing(t) * 10) | is_set(solver.failure)
    solver.status = where(is_stuck, FAILED, solver.status)
    give_up(is_stuck)
    remaining = abs(solver.end - t)
    even = remaining / at_least((remaining / (h * 1.05)).intrinsic("ceil"), 1)
    length = where(is_set(solver.is_derivative), even, h)
    reached = t + length * solver.direction
    is_last = ((reached - solver.end) * solver.direction > 0) | (is_set(solver.is_derivative) & (even >= remaining))
    return where(is_last, solver.end, reached)


def grown_step(solver: View, length: IrValue, factor: IrValue) -> IrValue:
    """The proposal after an accepted step. One that was cut short for a stop does not hold a derivative back."""
    keeps = is_set(solver.is_derivative) & (factor >= 1)
    return where(keeps, at_least(length * factor, solver.h), length * factor)
