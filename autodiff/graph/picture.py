"""A graph or a tape as a diagram, in Graphviz's language.

Both are first listed as `Item`s, each with a path of scopes. Scopes are then opened, the smallest first, for as long as
the boxes stay within a limit. A scope that is still too large for that, as a Python loop makes it, is shown with one
box for each op of each line of the user's code, then for each line, and in the end in consecutive parts.
"""

from __future__ import annotations

import collections
import html
import itertools
import os
import subprocess
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autodiff.graph.function import Function
from autodiff.graph.leaves import constant, output, placeholder
from autodiff.graph.node import Node
from autodiff.tape import records
from autodiff.tape.recording import Recording, State
from gradients import Error
from gradients.errors import line_of

LIMIT = 50
_LONGEST_TEXT = 40
_STYLES = {
    "op": 'fillcolor="#ffffff"',
    "input": 'shape=ellipse, fillcolor="#d9ecd4"',
    "variable": 'shape=cylinder, style=filled, fillcolor="#fdebc8"',
    "constant": 'shape=ellipse, fillcolor="#eeeeee"',
    "folded": 'shape=box3d, style=filled, fillcolor="#dbe7f6"',
}


@dataclass(eq=False)
class Item:
    path: tuple[str, ...]
    title: str
    op: str
    detail: str
    site: Any
    style: str = "op"
    inputs: list[Item] = field(default_factory=list)
    after: list[Item] = field(default_factory=list)


def graph_items(names: Mapping[Node, str], after: Mapping[Node, Sequence[Node]]) -> list[Item]:
    items: list[Item] = []
    found: dict[Node, Item] = {}
    for node, name in names.items():
        *path, title = name.split("/")
        _add_node(node, tuple(path), title, found, items)
    for node, earlier in list(after.items()):
        if node in found:
            found[node].after = [found[x] for x in earlier if x in found]
    return items


def _add_node(node: Node, path: tuple[str, ...], title: str, found: dict[Node, Item], items: list[Item]) -> None:
    """Literals are left out, and the results of an op are one box with it. A loop or branch is a scope."""
    source = node.inputs[0] if node.op is output else node
    if source in found or source.op is constant:
        found.update({node: found[source]} if source in found else {})
        return
    params = source.params
    style = (
        "variable"
        if "variable" in params
        else "op"
        if node.op is not placeholder
        else "constant"
        if params
        else "input"
    )
    detail = "" if node.dtype is None else node.describe()
    inputs = [found[x] for x in source.inputs if x in found]
    functions = {role: value for role, value in params.items() if isinstance(value, Function)}
    if functions:
        path, title = (*path, title), "results"
        operands, inputs = source.inputs, []
        for role, function in functions.items():
            inner = {x: found[y] for x, y in zip(function.inputs[::-1], operands[::-1]) if y in found}
            for x in function.nodes:
                _add_node(x, (*path, role) if len(functions) > 1 else path, x.op.name, inner, items)
            inputs += [inner[y] for y in function.outputs if y in inner]
        inputs += [found[x] for x in operands[:1] if x in found and source.op.name == "cond"]
    found[node] = found[source] = Item(
        path, title, style if source.op is placeholder else source.op.name, detail, source.site, style, inputs
    )
    items.append(found[node])


def tape_items(recording: Recording) -> list[Item]:
    """A tape has no scopes, so its ops are grouped by the user's function that ran them."""
    if recording.state is State.FINISHED:
        raise Error("This tape has freed its records.", "draw it before `gradient`, or make it persistent.")
    found: dict[int, Item] = {}
    for index, (op, parents, _, out, _, site) in itertools.islice(enumerate(recording.records), 2, None):
        inputs = [found[parent] for parent in parents if parent in found]
        if op is records.part:
            found[index] = inputs[0]
        elif op is records.source:
            found[index] = Item((), f"watched {recording.source_indices.index(index)}", "source", "", None, "input")
        else:
            detail = f"{out.dtype}{list(out.shape)}" if hasattr(out, "dtype") else ""
            path = (site[0].co_name,) if site and site[0].co_name != "<module>" else ()
            found[index] = Item(path, op.name, op.name, detail, site, "op", inputs)
    return list(dict.fromkeys(found.values()))


@dataclass(eq=False)
class _Box:
    """Items that are drawn as one, within the scope `path`. Those of a folded scope lie under `path + (scope,)`."""

    path: tuple[str, ...]
    items: list[Item]
    scope: str | None = None
    title: str = ""

    def label(self) -> list[str]:
        first, count = self.items[0], len(self.items)
        if self.scope is None and count == 1:
            return [
                first.title,
                *([first.op] if not first.title.startswith(first.op) and first.style == "op" else []),
                first.detail,
            ]
        ops = collections.Counter(item.op for item in self.items)
        common = ", ".join(op for op, _ in ops.most_common(3)) + (", ..." if len(ops) > 3 else "")
        return [self.title or self.scope or "", f"{count:,} node{'s' * (count > 1)}", common]


def _line(item: Item) -> str:
    return f"{Path(item.site[0].co_filename).name}:{line_of(item.site)}" if item.site else item.op


def _grouped(things: Sequence[object], key: Any) -> dict[Hashable, list[Any]]:
    groups = collections.defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return groups


def _ways_to_show(path: tuple[str, ...], items: list[Item], room: int) -> Iterator[list[_Box]]:
    """Ever coarser boxes for the contents of a scope. The last way fits into `room`."""
    depth = len(path)
    own = [item for item in items if len(item.path) == depth]
    inner = _grouped([item for item in items if len(item.path) > depth], lambda item: item.path[depth])
    scopes = [_Box(path, members, str(name)) for name, members in inner.items()]
    yield scopes + [_Box(path, [item]) for item in own]
    families = [
        _Box(path, [x for box in boxes for x in box.items], title=f"{stem} ×{len(boxes):,}") if boxes[1:] else boxes[0]
        for stem, boxes in _grouped(scopes, lambda box: box.scope.rstrip("0123456789").rstrip("_")).items()
    ]
    lines = {item.site: _line(item) for item in {item.site: item for item in own}.values()}
    for key in (lambda x: (x.site, x.op), lambda x: lines[x.site]):
        loops = [_Box(path, members, title=_line(members[0])) for members in _grouped(own, key).values()]
        yield scopes + loops
        yield families + loops
    size = -(-len(items) // max(min(room, 12), 1))
    parts = [items[start : start + size] for start in range(0, len(items), size)]
    yield [_Box(path, part, title=f"part {at + 1} of {len(parts)}") for at, part in enumerate(parts)]


def _fold(items: list[Item], limit: int) -> list[_Box]:
    def show(path: tuple[str, ...], members: list[Item], room: int) -> list[_Box]:
        return next(way for way in _ways_to_show(path, members, room) if len(way) <= room)

    boxes = show((), items, max(limit, 1))
    while (room := limit - len(boxes) + 1) > 1 and (folded := [box for box in boxes if box.scope is not None]):
        # Scopes of one size are most likely alike, and open together or not at all.
        size = min(len(box.items) for box in folded)
        alike = [box for box in folded if len(box.items) == size]
        share = (room - 1) // len(alike) + 1
        for box in alike:
            inside = show((*box.path, box.scope), box.items, share)  # type: ignore[arg-type]
            if inside[0].title.startswith("part ") or (
                len(inside) == 1 < size and inside[0].title == _line(box.items[0])
            ):
                box.title, box.scope = box.scope or "", None
            else:
                at = boxes.index(box)
                boxes[at : at + 1] = inside
    return boxes


def _text(lines: Sequence[str]) -> str:
    """A quoted label. Graphviz would read `\\N` and `&lt;` in users' text as instructions."""
    shown = ["".join(c if c.isprintable() else "?" for c in line) for line in lines if line]
    cut = [line if len(line) <= _LONGEST_TEXT else line[: _LONGEST_TEXT - 3] + "..." for line in shown]
    return '"' + "\\n".join(html.escape(line).replace("\\", "\\\\") for line in cut) + '"'


def _clusters(boxes: list[_Box], depth: int, numbers: dict[_Box, int], counter: Iterator[int]) -> Iterator[str]:
    for scope, members in _grouped(boxes, lambda box: box.path[depth : depth + 1]).items():
        if scope:
            yield f"subgraph cluster_{next(counter)} {{ label={_text(scope)};"  # type: ignore[arg-type]
            yield from _clusters(members, depth + 1, numbers, counter)
            yield "}"
            continue
        for box in members:
            style = box.items[0].style if len(box.items) == 1 and box.scope is None else "folded"
            where = _text([_line(box.items[0])])
            yield f"n{numbers[box]} [label={_text(box.label())}, tooltip={where}, {_STYLES[style]}];"


def to_dot(items: list[Item], path: str | os.PathLike[str] | None = None, limit: int = LIMIT) -> str:
    boxes = _fold(items, limit) if items else []
    numbers = {box: number for number, box in enumerate(boxes)}
    place = {item: numbers[box] for box in boxes for item in box.items}
    edges = {(place[x], place[item]): " [style=dashed]" for item in items for x in item.after}
    edges |= {(place[x], place[item]): "" for item in items for x in item.inputs}
    lines = [
        "digraph {",
        'graph [fontname="Helvetica", fontsize=11, labeljust=l, style=rounded, color="#9aa7b8", ranksep=0.3];',
        'node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", color="#55606e", height=0.3];',
        'edge [color="#55606e", arrowsize=0.7];',
        *_clusters(boxes, 0, numbers, itertools.count()),
        *(f"n{start} -> n{end}{style};" for (start, end), style in edges.items() if start != end),
        "}\n",
    ]
    text = "\n".join(lines)
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def to_svg(dot: str) -> str:
    try:
        return subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, encoding="utf-8", check=True).stdout
    except FileNotFoundError:
        raise Error("Drawing needs Graphviz's `dot` program.", "install Graphviz, or save to_dot(path).") from None
