"""`fast.export(stem, *args)`: one trace, as a C function. What `jit` guards in Python is fixed for good."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture.labelled import LabelledStructure
from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.graph.stage import Stage
from autodiff.runtime.export import Parameter, c_name, export_function
from autodiff.runtime.plan import compile_function
from autodiff.runtime.targets import target_named
from autodiff.tape.boundary import live_value, numeric
from autodiff.tape.variable import present
from autodiff.tensor.parameters import Path
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.tracebacks import without_our_frames
from autodiff.trace.effects.ending import Ending
from autodiff.trace.guards.containers import Floats
from autodiff.trace.style import Style
from autodiff.transforms.jit.planning import Call, trace
from autodiff.transforms.transformed import Transformed
from gradients import Traced, UnsupportedError
from gradients.errors import Site
from gradients.traced import spec_of


class _Flat(Transformed):
    """The function of one argument for each pointer, so that each is sure to be an input of its own."""

    def __call__(self, *pointers: object) -> list[Tensor]:
        structure, places, paths = self.options
        given = dict(zip(places, pointers))
        args, kwargs = structure.rebuild([given.get(at, x) for at, x in enumerate(structure.leaves)])
        result = LabelledStructure(capture.call(self.function, *args, **kwargs))
        paths[:] = result.paths
        return [Tensor(numeric(y, "The function's result")) for y in result.leaves]


@without_our_frames
def export(
    function: Callable[..., object],
    stem: str | os.PathLike[str],
    args: Sequence[object],
    kwargs: dict[str, object],
    cpu: str | None,
    triple: str | None,
) -> None:
    c_name(stem)
    target, structure = target_named(cpu, triple), LabelledStructure((tuple(args), kwargs))
    places = [at for at, x in enumerate(structure.leaves) if type(x) not in (bool, int)]
    examples, result_paths = [_own_copy(structure.leaves[at]) for at in places], list[Path]()
    flat = _Flat(function, structure, places, result_paths)
    ending, values = _traced(flat, examples)
    inputs = list(ending.tracing.outside.inputs)
    positions = {id(found.original): at for at, found in enumerate(inputs)}
    arguments = []
    for place, example in zip(places, examples):
        label, at = _label(function, structure.paths[place]), positions.get(id(example))
        if at is None or inputs[at].is_pinned:
            raise _refusal(f"needs the numbers in {label} while it is traced, so they could never change", None)
        arguments.append(Parameter(label, spec_of(ending.graph.inputs[at]), at))
    graph = Function(ending.graph.inputs, [_node_of(y, ending) for y in ending.returned], ending.graph.guards)
    results = [Parameter("result" + _subscripts(path), spec_of(y)) for path, y in zip(result_paths, graph.outputs)]
    read, passed = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs), {x.input for x in arguments}
    captured = {at: x if graph.inputs[at] in read else np.zeros(0) for at, x in enumerate(values) if at not in passed}
    export_function(stem, graph, arguments, results, captured, target)


def _traced(flat: _Flat, examples: list[object]) -> tuple[Ending, list[np.ndarray]]:
    """A trace whose guards hold for the example, and the value of each of its inputs."""
    style = Style(floats=Floats.ALL)
    while True:
        ending = trace(Call(flat, tuple(examples), {}), style)
        if not isinstance(ending, Ending):
            assert ending.refusal is not None
            if isinstance(ending.refusal.fault, Exception):
                raise ending.refusal.fault
            raise _refusal(ending.refusal.text or "is called within a tape or a transform", ending.refusal.site)
        if ending.has_effects or ending.journal.described:
            changed = [*ending.changed, *(found.source.label for found, _ in ending.writes)]
            effects = [*ending.journal.described, *((f"changes {label}", None) for label in changed)]
            raise _refusal(*effects[0]) if effects else _refusal("has effects", None)
        graph = ending.graph
        values = [np.asarray(found.original, x.dtype) for found, x in zip(ending.tracing.outside.inputs, graph.inputs)]
        holds = type(compile_function(graph).run([x[()] for x in values])) is tuple
        if holds or (next_style := ending.tracing.next_style()) is None:
            return ending, values
        style = next_style


def _own_copy(leaf: object) -> object:
    """An equal value that is no other argument, and nothing that the function captures."""
    if type(leaf) is float:
        return float.fromhex(leaf.hex())
    value = np.array(numeric(present(leaf), "An argument"), order="C")
    return value if isinstance(leaf, np.ndarray) else value[()]


def _node_of(result: Tensor, ending: Ending) -> Node:
    value = live_value(result)
    if not isinstance(value, Traced):
        return Stage().constant(value)
    return next(ending.outputs[name] for name, output in ending.results.outputs.items() if output is value)


def _label(function: Any, path: Path) -> str:
    _, key, *inner = path
    if isinstance(key, int):
        names: list[str] = []
        with suppress(TypeError, ValueError):
            names = [x.name for x in inspect.signature(function).parameters.values() if x.kind < x.VAR_POSITIONAL]
        key = names[key] if key < len(names) else f"argument {key}"
    return f"{key}{_subscripts(inner)}"


def _subscripts(path: Sequence[object]) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _refusal(reason: str, site: Site | None) -> UnsupportedError:
    return UnsupportedError(
        f"The function cannot be exported, as it {reason}.",
        "export a function that only computes its result from its arguments and from constants.",
        site,
    )
