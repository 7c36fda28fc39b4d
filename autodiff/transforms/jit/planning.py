"""Running a function once, and making from that run the code that serves all calls like it.

A trace changes nothing outside itself, and its own result is thrown away: even the first call is served by the plan.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture import rewriter  # noqa: F401  (Loaded with the compiler, as every trace needs it.)
from autodiff.capture.merging import CannotMerge, check_merged_arrays
from autodiff.capture.observer import observing
from autodiff.graph.function import Function
from autodiff.runtime.plan import compile_function
from autodiff.tape.borrowed import before_write
from autodiff.tape.variable import Variable
from autodiff.trace import active
from autodiff.trace.guards.checks import Checks, Declined, Miss, insisting
from autodiff.trace.guards.containers import Floats
from autodiff.trace.guards.inputs import Input
from autodiff.trace.style import Style
from autodiff.trace.tracing import Tracing
from autodiff.transforms.jit.entry import RAISED, Entry, PathMiss, Refusal
from autodiff.transforms.jit.observer import TraceObserver
from autodiff.transforms.jit.probation import LONG, Probation
from autodiff.transforms.jit.results import Results
from gradients.errors import IS_USER_FILE
from gradients.registry import REVISION


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def trace(call: Call, style: Style) -> Entry:
    """The entry for `call`: a plan, or a refusal that holds while what the function read so far stays the same."""
    tracing = Tracing(style)
    outside = tracing.outside
    results = Results(outside)
    try:
        graph, ending = _run(call, TraceObserver(tracing), tracing, results)
    except CannotMerge:
        return trace(call, style)
    except (Exception, Declined) as error:
        # A tensor cannot go everywhere that a Python number can.
        if style.integers and type(error) is not Declined:
            return trace(call, replace(style, integers=False))
        if outside.inputs.has_floats and type(error) is not Declined:
            return trace(call, replace(style, floats=Floats.NONE))
        if isinstance(error, Declined):
            # A refusal that came after a branch on data may not hold for other data.
            return _refusing(outside.checks, Refusal(error.reason, error.site, error.passing or tracing.branched))
        reason = f"raises {type(error).__name__} when it is traced ({str(error).strip():.200})"
        return _refusing(outside.checks, Refusal(reason, _site_of(error), passing=True))
    finally:
        tracing.close()
    return _compiled(graph, tracing, results, ending)


def _run(call: Call, observer: TraceObserver, tracing: Tracing, results: Results) -> tuple[Function, _Ending]:
    outside = tracing.outside
    token, collecting = active.set(tracing), gc.isenabled()
    gc.disable()  # All that a trace builds stays alive, and searching it for garbage takes a third of a long one.
    try:
        revision = outside.checks.constant(REVISION)
        outside.checks.miss_if(f"{revision}[0] != {REVISION[0]}", "no rule has been registered since", routine=True)
        function = outside.adopt(call.function, outside.checks.root(call.function))
        args, kwargs = outside.arguments(call.args, call.kwargs)
        with insisting(), observing(observer):
            result = capture.call(function, *args, **kwargs)
        check_merged_arrays(observer)
        code = results.code(result)
        writes = [(found, results.output(found.current())) for found in outside.finish()]
        return tracing.outermost.finish(results.outputs), _Ending(code, writes)
    finally:
        active.reset(token)
        if collecting:
            gc.enable()


@dataclass
class _Ending:
    result: str
    writes: list[tuple[Input, str]]


def _site_of(error: Exception) -> Any:
    """The user's innermost line in a traceback."""
    site, link = None, error.__traceback__
    while link is not None:
        if IS_USER_FILE[link.tb_frame.f_code.co_filename]:
            site = link.tb_frame.f_code, link.tb_lasti
        link = link.tb_next
    return site


def _refusing(checks: Checks, refusal: Refusal) -> Entry:
    run = checks.build([f"return {checks.constant(refusal)}"])
    return Entry(run, run, checks.misses, refusal=refusal)


def _compiled(graph: Function, tracing: Tracing, results: Results, ending: _Ending) -> Entry:
    outside = tracing.outside
    read = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    used = [(node, found) for node, found in zip(graph.inputs, outside.inputs) if node in read]
    plan = (Probation if tracing.branched and len(graph.nodes) > LONG else compile_function)(
        Function([node for node, _ in used], graph.outputs, graph.guards)
    )
    paths: list[Miss] = [PathMiss("the data take the same path", node.site) for node in graph.guards]
    checks = outside.checks
    attempt = [
        "try:",
        f"    out = {checks.constant(plan.call)}({', '.join(_argument(found) for _, found in used)})",
        "except Exception:",
        f"    return {checks.constant(RAISED)}",
        f"if type(out) is not tuple: return {checks.constant(paths)}[out]",
    ]
    finish = [f"[{', '.join(f'o{at}' for at in range(len(graph.outputs)))}] = out"]
    for found, output in ending.writes:
        target = found.source.code
        if type(found.handle) is Variable:
            finish.append(f"{target} = {output}")
        else:
            finish += f"{checks.constant(before_write)}({target})", f"{target}[...] = {output}"
    run = checks.build([*attempt, *finish, *results.lines, f"return {ending.result}"])
    rehearse = checks.build(attempt) if ending.writes else run
    inputs = [found.source.label for _, found in used]
    return Entry(run, rehearse, checks.misses + paths, plan, inputs=inputs, assumed=tracing.assumed, work=tracing.work)


def _argument(found: Input) -> str:
    is_boxed = type(found.original) is np.ndarray and not found.original.shape
    return f"{found.source.code}[()]" if is_boxed else found.source.code
