"""The graph as users hold it."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from numpy.typing import DTypeLike

from autodiff import capture
from autodiff.capture import once
from autodiff.graph import picture
from autodiff.graph.node import Results
from autodiff.graph.stage import NO_PARAMS
from autodiff.session.builder import Builder, checked_dtype
from autodiff.session.errors import ShapeError
from autodiff.session.functions import GraphFunction
from autodiff.session.saving import files
from autodiff.session.scopes import Names, Scope, checked_name, opened, scope_of
from autodiff.session.sizes import Size
from autodiff.tape.variable import Variable
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.tracebacks import without_our_frames
from autodiff.tensor.trees import flatten
from gradients import Spec

T = TypeVar("T")


class Graph(Builder):
    """A computation that is built once and run many times.

    NumPy calls on a graph's tensors add nodes to it, and a `Session` runs them. `graph[name]` is the tensor of that
    name, iteration gives the names, and `len` counts them.
    """

    def placeholder(  # type: ignore[override]
        self, dtype: DTypeLike = float, shape: int | Iterable[int | None] | None = None, name: str | None = None
    ) -> Tensor:
        """An input, whose value each run feeds.

        Args:
            dtype: A dtype of numbers or booleans.
            shape: `None` stands for a size, or for the whole shape, that only the feed will tell.
            name: Its name within the open scope. A name that is taken gets a number.
        """
        kind, dims = checked_dtype(dtype), None
        if shape is not None:
            sizes = list(shape) if isinstance(shape, Iterable) else [shape]
            sizes = [None if isinstance(size, Size) else size for size in sizes]
            if not all(size is None or (isinstance(size, numbers.Integral) and int(size) >= 0) for size in sizes):
                fix = "give whole numbers, and None for an unknown size."
                raise ShapeError(f"A placeholder cannot have the shape {shape!r}.", fix)
            dims = tuple(None if size is None else int(size) for size in sizes)
        return self.input(self.leaf(Spec(dims, kind), NO_PARAMS, "placeholder" if name is None else name))  # type: ignore[arg-type]

    def control_dependencies(self, tensors: object) -> AbstractContextManager[Scope]:
        """A block whose nodes make a run that needs them run `tensors` first. Nested blocks add up."""
        outer = scope_of(self)
        return opened(self, outer.prefix, (*outer.after, *map(self.target_of, flatten(tensors)[0])))

    @without_our_frames
    def call(self, f: Callable[..., T], *args: object, **kwargs: object) -> T:
        """`f(*args, **kwargs)` as a transform runs it, so that SciPy, `math.exp` and `np.array` build nodes too."""
        with self.scope(), once.building_graph():
            return capture.call(f, *args, **kwargs)

    def named(self, name: str, tensor: T) -> T:
        """Give the node of `tensor` this name within the open scope, and return `tensor`."""
        node = self.node_of(tensor, "The value to name")
        self.names.give(node, self.names.reserve(scope_of(self).prefix + checked_name(name)))
        return tensor

    def function(
        self, inputs: object, outputs: object, name: str = "function", output_names: Sequence[str] | None = None
    ) -> GraphFunction:
        """A part of the graph as a function, to call on arrays, on a tape or in any graph.

        Args:
            inputs: The tensors for which a call gives values, in order. They need not be placeholders.
            outputs: The tensors that it returns, in their nesting.
            name: The scope of the nodes that a call in a graph builds.
            output_names: If given, the call returns a dict with these keys.
        """
        return GraphFunction(self, inputs, outputs, checked_name(name), output_names)

    @property
    def variables(self) -> dict[str, Variable]:
        """The variables that the graph reads or assigns, by name. A name that is taken gets a number."""
        names, used = Names(), [x.params["variable"] for x in self.names.of.copy() if "variable" in x.params]
        return {names.reserve(variable.name or "variable"): variable for variable in dict.fromkeys(used)}

    @without_our_frames
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the nodes, their names and the variables' values to a file. If that fails, an older file is kept."""
        files.save(self, path)

    @staticmethod
    @without_our_frames
    def load(path: str | os.PathLike[str], max_bytes: int = 2**32) -> Graph:
        """The graph that this or an earlier release saved, with new `variables`. No code in the file is run.

        Args:
            path: The file.
            max_bytes: A file whose contents would take more memory is refused.
        """
        return files.load(Graph, path, max_bytes)

    def __reduce__(self) -> tuple[object, ...]:
        return files.unpickled, (Graph, *files.pickled(self))

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, node in self.names.nodes.copy().items() if not isinstance(node, Results)])

    def __len__(self) -> int:
        return len(self.names.of) - sum(len(outputs) > 1 for outputs in list(self._outputs.values()))

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} nodes>"

    def to_dot(self, path: str | os.PathLike[str] | None = None, limit: int = picture.LIMIT) -> str:
        """The graph in Graphviz's language, folded to at most `limit` boxes, and saved to `path` if one is given."""
        return picture.to_dot(picture.graph_items(self.names.of.copy(), self.after), path, limit)

    def _repr_svg_(self) -> str:
        return picture.to_svg(self.to_dot())
