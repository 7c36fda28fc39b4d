"""The three kinds of check: a function, a formula, and the table of ops."""

import inspect
import re
import shlex
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.check import Report, check_gradient
from autodiff.check.advice import is_value_and_gradient, suggesting_an_engine
from autodiff.check.api import Arguments
from autodiff.check.engines import choose_engine
from autodiff.check.layout import Layout
from autodiff.cli.errors import UsageError
from autodiff.cli.output import progress
from autodiff.cli.points import read_point
from autodiff.cli.results import Results
from autodiff.cli.targets import Loader
from autodiff.differences.slopes import quietly
from autodiff.tensor.trees import map_leaves

if TYPE_CHECKING:
    from autodiff.cli.judge import Judge

_SOURCES = {"tape": "tape", "torch": "torch", "jax": "jax", "true": True, "True": True}


def run(options: Namespace) -> Results:
    return (_table if options.ops else _function if options.expr is None else _formula)(options)


def _command(words: list[str], *without: str) -> str:
    """The command that repeats a check, less the options that write files."""
    dropped = ("--json", "--junit", "--html", *without)
    kept = [
        word for last, word in zip(["", *words], words) if last not in dropped and word.split("=")[0] not in dropped
    ]
    return shlex.join(["gradient-check", *kept])


def _random(options: Namespace, shape: tuple[int, ...]) -> Any:
    low, high = options.bounds or (-1, 1)
    real, imaginary = np.random.default_rng(options.seed).uniform(low, high, (2, *shape))
    return real + 1j * imaginary if "complex" in (options.dtype or "") else real


def _function(options: Namespace) -> Results:
    loader = Loader()
    f = loader.function(options.target)
    claims: dict[str, Any] = {
        name: _SOURCES[given] if name == "grad" and given in _SOURCES else loader.function(given, options.target)
        for name in ("grad", "hessian", "hvp")
        if (given := getattr(options, name))
    }
    values, names = _arguments(f, options)
    positions = options.argnums or [0]
    argnums = positions[0] if len(positions) == 1 else tuple(positions)
    for at in Arguments(values, argnums).positions if options.dtype else []:
        values[at] = map_leaves(lambda leaf: _converted(leaf, options.dtype), values[at])
    arguments = Arguments(values, argnums)
    if _returns_its_gradient(f, arguments, claims.get("grad"), options):
        claims["grad"] = True
    with progress(f"Evaluating {options.target}") as advance:
        claims |= {"order": options.order, "compiled": options.compiled, "seed": options.seed}
        report = check_gradient(f, *values, argnums=argnums, progress=advance, **claims)
    report.reproduce = _command(options.words)
    shapes = ", ".join(map(str, Layout(arguments.point, "The point").shapes[:6]))
    varied = ", ".join(names[at] if at < len(names) else f"argument {at}" for at in positions)
    return Results(f"{options.target}, in {varied} of shape {shapes}", {options.target: report})


def _converted(leaf: Any, dtype: str) -> Any:
    if np.iscomplexobj(leaf) and "complex" not in dtype:
        raise UsageError(f"the point is complex, so it cannot be converted to {dtype}")
    return np.asarray(leaf, dtype)[()]


def _arguments(f: Callable[..., Any], options: Namespace) -> tuple[list[Any], list[str]]:
    """The positional arguments, and their names. A point whose labels are the parameters' names is spread over them."""
    try:
        signature = inspect.signature(f)
    except ValueError:  # Compiled functions may have none.
        signature = inspect.signature(lambda *args: None)
    parameters = [p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [p.name for p in parameters]
    required = [p.name for p in parameters if p.default is p.empty]
    values = [] if options.shape is None else [_random(options, options.shape)]
    values += [read_point(words, required if len(required) > 1 else (), options.decimal) for words in options.at]
    if (
        len(values) == 1
        and isinstance(values[0], dict)
        and values[0]
        and set(values[0]) == set(names[: len(values[0])])
    ):
        values = [values[0][name] for name in names[: len(values[0])]]
    try:
        signature.bind(*values)
    except TypeError as error:
        raise UsageError(f"{options.target}{signature}: {error}; give one --at for each argument") from error
    return values, names


def _returns_its_gradient(f: Callable[..., Any], arguments: Arguments, grad: Any, options: Namespace) -> bool:
    """Whether `f` has SciPy's form `(value, gradient)`. Any other result has to suit the options."""
    inputs = Layout(arguments.point, "The point")
    point = choose_engine(grad, arguments.point, False).convert(inputs.tree(inputs.flat(arguments.point)))
    with quietly(), suggesting_an_engine(f) if grad is None else nullcontext():
        result = arguments.bind(f)(point)
    if grad is True or (grad is None and not options.jacobian and is_value_and_gradient(result, inputs)):
        return True
    outputs = Layout(result, f"The result of {options.target}")
    if outputs.size > 1 and not options.jacobian:
        found = f"an array of shape {outputs.shapes[0]}" if outputs.shapes[0] else "a complex number"
        raise UsageError(
            f"{options.target} returned {found if len(outputs.shapes) == 1 else f'{len(outputs.shapes)} values'}, "
            "not a real scalar; reduce it to one number, or pass --jacobian to check its Jacobian"
        )
    return False


def _formula(options: Namespace) -> Results:
    from autodiff.cli.expression import Formula

    formula = Formula(options.expr)
    words = [word for group in options.at for word in group]
    given = read_point(words, formula.names, options.decimal) if words else _random(options, (len(formula.names),))
    if isinstance(given, np.ndarray | float) and np.size(given) == len(formula.names):
        given = dict(zip(formula.names, np.ravel(given)))
    fits = isinstance(given, dict) and sorted(given) == formula.names
    if not fits or not all(_is_finite_real(x) for x in given.values()):
        raise UsageError(f"--at must give one finite real number for each of {', '.join(formula.names)}")
    point = {name: float(given[name]) for name in formula.names}
    formula.values(point)  # A point outside its domain need not wait for SymPy to load.
    from autodiff.cli.judge import Judge

    judge = Judge(formula, point)
    symbolic = judge.report()
    numeric = check_gradient(formula, point, order=options.order, compiled=options.compiled, seed=options.seed)
    if numeric.verdict == "fail" and (doubt := _doubt(judge, symbolic, numeric)):
        numeric.verdict, numeric.reason = "inconclusive", f"the values do not bear the claim out, but {doubt}"
    symbolic.reproduce = numeric.reproduce = _command(options.words)
    title = f"{formula.text} at " + ", ".join(f"{name}={value:g}" for name, value in point.items())
    return Results(title, {"against SymPy": symbolic, "against values": numeric}, judge.derivatives())


def _is_finite_real(x: Any) -> bool:
    return not isinstance(x, dict | list) and np.shape(x) == () and np.isrealobj(x) and bool(np.isfinite(x))


def _doubt(judge: "Judge", symbolic: Report, numeric: Report) -> str:
    """Why differences that contradict the tape are no proof against it, if they are not."""
    if symbolic.verdict == "inconclusive":
        return symbolic.reason
    if symbolic and numeric.order == 1 and numeric.source == symbolic.source:
        return "SymPy does, so rounding in the formula hides its slope"
    if numeric.pattern == "not finite" and numeric.order > 1:
        return "a part of the formula has a kink or a pole at this point"
    return "" if judge.stays_within(1e8) else "the formula's parts differ too much in size for differences to tell"


def _table(options: Namespace) -> Results:
    from autodiff.check.ops import check_entry
    from gradients import table

    if options.target:
        Loader().module(options.target)
    try:
        pattern = re.compile(options.only or "")
    except re.error as error:
        raise UsageError(f"--only is not a regular expression: {error}") from error
    matching = {name: entry for name, entry in table().items() if pattern.search(name)}
    entries = {name: entry for name, entry in matching.items() if entry.sample}
    if not entries:
        raise UsageError(f"no entry with a rule to check matches --only {options.only}")
    results = Results("the table of ops", {}, brief=True)
    with progress("Checking ops", len(entries)) as advance, warnings.catch_warnings(action="ignore"):
        for name, entry in entries.items():
            report = check_entry(entry, order=options.order, compiled=options.compiled, seed=options.seed)
            report.reproduce = f"{_command(options.words, '--only')} --only {shlex.quote(f'^{re.escape(name)}$')}"
            results.reports[name] = report
            advance()
    if rest := len(matching) - len(entries):
        results.notes.append(f"{rest} more entries pass no gradient or have no sample, and were not checked")
    return results
