"""Values whose shape is not fully known until they are fed.

No rule or composite ever sees an unknown size. A call on such a value stays one `Pending` node, which holds the call
itself, and is made for real when a run knows the shapes. Its own shape is learnt by `probing`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from autodiff.graph.node import Node, UnknownShapeError, as_operand
from autodiff.graph.stage import Stage, private
from autodiff.session.errors import misfit
from autodiff.session.probing import Dims, broadcast_dims, probe
from autodiff.session.sizes import Size, moved, nodes_behind, resolved, shape_with_sizes
from autodiff.tape.variable_expr import VariableExpr
from autodiff.tensor import dispatch
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.tensor.trees import Rebuild, flatten, only
from gradients import Entry, Error, Op, Spec, Traced, UnsupportedError
from gradients.errors import user_site

METHODS = ("__getitem__", "reshape", "transpose", "flatten", "astype", "copy", "view")


class Method:
    """One of ndarray's `METHODS`, as a function."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        return getattr(x, self.name)(*args, **kwargs)


Callee = Entry | Callable[..., Any]


class Pending(Op):
    """`expand(stage, inputs)` builds the results on `stage`, from nodes whose shapes are known.

    `between` are the nodes upstream that it has to see as they were built, even if they are fed. `arguments` are the
    plain values that it holds. `call` is the callee with its arguments and keywords, unless it is a gradient.
    """

    family = "pending"

    def __init__(
        self,
        name: str,
        expand: Callable[[Stage, list[Node]], Sequence[Any]],
        between: Sequence[Node] = (),
        arguments: Sequence[object] = (),
        call: tuple[Callee, Sequence[object], dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(name, expand, multiple=True)
        self.expand, self.between, self.arguments, self.call = expand, between, arguments, call


class UnsizedNode(Node):
    """A node whose `dims` hold `None`, or are `None`. Its level is above all others, so every op on it comes here."""

    __slots__ = ("dims",)

    def __init__(self, op: Op, inputs: Any, params: Any, dims: Dims, dtype: Any, site: Any, stage: Stage) -> None:
        self.op, self.inputs, self.params, self.dims, self.dtype = op, inputs, params, dims, dtype
        self.site, self.stage, self.level = site, stage, sys.maxsize

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.refuse() if self.dims is None else self.dims

    def refuse(self, *_: object) -> NoReturn:
        raise UnknownShapeError(
            f"This needs the whole shape of {self!r}, which is known only once it is fed.",
            "give the placeholder a full shape. Otherwise use x.shape[0] for len(x), scan to loop over rows, "
            "and symbolic_gradients to differentiate.",
        )

    # Tapes and other stages ask these before they take a value in.
    may_vary = as_strong = layout = refuse

    def __len__(self) -> int:
        return self.refuse() if self.shape[0] is None else self.shape[0]

    def apply(self, op: Op, operands: Sequence[object], params: dict[str, Any]) -> Any:
        return defer(op, tuple(operands), params)

    def call_known(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        if entry.function in (np.shape, np.ndim) and type(unwrap(args[0])) is UnsizedNode:
            return shape_with_sizes(self) if entry.function is np.shape else len(self.shape)
        return defer(entry, args, kwargs)

    def call_unknown(self, function: object, args: object, kwargs: dict[str, Any]) -> Any:
        self.refuse()

    def describe(self) -> str:
        return f"{self.dtype}{'[...]' if self.dims is None else list(self.dims)}"


def _deferring(name: str) -> Callable[..., Any]:
    def method(*args: object, **kwargs: object) -> Any:
        return defer(Method(name), args, kwargs)

    return method


class Unsized(Tensor):
    """The handle of an `UnsizedNode`. It cannot be written to, so `x += y` makes a new tensor, as for a scalar."""

    __slots__ = ()
    is_scalar = False  # type: ignore[assignment]
    shape = property(lambda self: shape_with_sizes(self.value))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(np.real)
    imag = property(np.imag)
    size = property(lambda self: np.size(self))  # type: ignore[assignment]

    def call_known(self, entry: Entry, args: object, kwargs: dict[str, Any]) -> Any:
        return self.value.call_known(entry, args, kwargs)

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        return self.value.apply(op, operands, params)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, key: object, new: object) -> None:
        raise _no_writes()


for _name in METHODS:
    setattr(Unsized, _name, _deferring(_name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Unsized, f"__i{_name}__", getattr(Tensor, f"__{_name}__"))


def _no_writes() -> Error:
    return UnsupportedError(
        "A write met a tensor whose shape is not fully known.",
        "build a new tensor, with np.where or np.concatenate, or give the placeholder a full shape.",
    )


def dims_of(x: Any) -> Dims:
    x = x.value if type(x) is Unsized else x
    return x.dims if type(x) is UnsizedNode else np.shape(x) if not hasattr(x, "shape") else x.shape


def spell(node: Node) -> str:
    dims = dims_of(node)
    return "any shape" if dims is None else f"shape {dims}"


def fits(shape: tuple[int, ...], dims: Dims) -> bool:
    return dims is None or (len(dims) == len(shape) and all(size in (None, known) for size, known in zip(dims, shape)))


def node_like(spec: Any, op: Op, inputs: tuple[Node, ...], params: dict[str, Any], site: Any, stage: Stage) -> Node:
    dims = dims_of(spec)
    return (UnsizedNode if dims is None or None in dims else Node)(op, inputs, params, dims, spec.dtype, site, stage)


def handle(node: Node) -> Tensor:
    return Unsized(node) if type(node) is UnsizedNode else Tensor(node)


def graph_of(values: Sequence[Any]) -> Any:
    """The innermost graph that any of `values`, of which one is unsized, belongs to."""
    graph = max((x.stage for x in values if isinstance(x, Node)), key=lambda stage: stage.level)
    if not graph.is_public or any(not isinstance(x, Node | VariableExpr) and x.level > graph.level for x in values):
        next(x for x in values if type(x) is UnsizedNode).refuse()
    graph.check_same_graph(values)  # type: ignore[attr-defined]
    return graph


def size_as_node(size: float) -> float:
    return size


def defer(callee: Callee, args: Sequence[object], kwargs: dict[str, Any], name: str = "") -> Any:
    """`callee(*args, **kwargs)` as one pending node. Its results come as tensors, nested as the callee's are."""
    leaves = list(map(unwrap, flatten((tuple(args), kwargs))[0]))
    traced = [x for x in leaves if isinstance(x, Traced) and not isinstance(x, Size)]
    nodes, rebuild = add_deferred(graph_of([*traced, *nodes_behind(leaves)]), callee, args, kwargs, None, name)
    return rebuild(list(map(handle, nodes)))


def add_deferred(
    graph: Any,
    callee: Callee,
    args: Sequence[object],
    kwargs: dict[str, Any],
    specs: Sequence[Spec] | None = None,
    name: str = "",
) -> tuple[Sequence[Node], Rebuild]:
    """The results' nodes, and their nesting. Results whose `specs` are given are not probed for: a run checks them."""
    leaves, rebuild = flatten((tuple(args), kwargs))
    leaves = [private(unwrap(x)) for x in leaves]
    leaves = [graph.lift(x) if isinstance(x, Traced) and not isinstance(x, Size) else x for x in leaves]
    behind_sizes = {node: graph.lift(node) for node in nodes_behind(leaves)}
    leaves = [moved(behind_sizes, x) for x in leaves]
    inputs = tuple(dict.fromkeys([*(x for x in leaves if isinstance(x, Node)), *behind_sizes.values()]))
    name, nesting = name or _name_of(callee), list[Rebuild]([only])

    def expand(stage: Stage, nodes: list[Node]) -> list[Any]:
        new = dict(zip(inputs, nodes))
        handles = {at: Tensor(new[x]) for at, x in enumerate(leaves) if isinstance(x, Node)}
        args, kwargs = rebuild(handles[at] if at in handles else resolved(new, x) for at, x in enumerate(leaves))
        result = dispatch.call_entry(callee, args, kwargs) if isinstance(callee, Entry) else callee(*args, **kwargs)
        results, nesting[0] = flatten(result)
        if any(tensor.value is not new[leaves[at]] for at, tensor in handles.items()):
            raise _no_writes()
        return [y if isinstance(y, Traced) else np.asarray(y)[()] for y in map(unwrap, results)]

    try:
        if specs is None and isinstance(callee, Op) and callee.family == "elementwise" and not behind_sizes:
            given = [as_operand(x) if isinstance(x, Node) else x for x in leaves[: len(args)]]
            specs = [Spec(broadcast_dims([dims_of(x) for x in given]), callee.dtypes(*given, **kwargs)[-1])]  # type: ignore
        elif specs is None:
            specs = probe(expand, [Spec(dims_of(x), x.dtype) for x in inputs], leaves, name == "getitem")  # type: ignore[arg-type]
    except (ValueError, TypeError, IndexError) as error:
        if isinstance(error, Error):
            raise
        raise misfit(name, inputs, error) from None
    plain = [x for x in leaves if not isinstance(x, Traced)]
    args, kwargs = rebuild(leaves)
    op = Pending(name, expand, arguments=plain, call=(callee, args, kwargs))
    return graph.add(op, inputs, {}, specs, user_site()), nesting[0]


def _name_of(callee: Callee) -> str:
    """What the node is named after."""
    if isinstance(callee, Op | Entry | Method):
        return callee.name.rpartition(".")[2].strip("_")
    return callee.__name__.removesuffix("_as_node").strip("_")
