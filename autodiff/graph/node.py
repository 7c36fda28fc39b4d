"""The one node type of every graph.

A node is immutable and its inputs are all nodes. Nodes hash by identity, so they may be keys of dicts and members of
sets; `==` builds a comparison node, so never look for one in a list.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.graph.leaves import constant
from autodiff.tensor.value import Value
from gradients import Op, Spec, UnsupportedError
from gradients.arrays import PYTHON_NUMBERS
from gradients.errors import Site
from gradients.op import Params
from gradients.traced import observe

if TYPE_CHECKING:
    from autodiff.graph.stage import Stage


class UnknownShapeError(UnsupportedError):
    """Something needs a size that only a run's feeds will tell."""


class Node(Value):
    """The result of `op(*inputs, **params)`, built at `site` and owned by `stage`."""

    __slots__ = ("op", "inputs", "params", "shape", "dtype", "site", "stage", "level")
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        params: Params,
        shape: Any,
        dtype: object,
        site: Site | None,
        stage: Stage,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        self.shape = shape
        self.dtype = dtype
        self.site = site
        self.stage = stage
        self.level = stage.level

    def apply(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        return self.stage.apply(op, operands, params)

    def concrete(self) -> Any:
        if self.op is constant:
            return self.params["value"]
        raise UnsupportedError(
            "Python asked for the value of a graph node, which has none until the graph runs.",
            "use np.where or cond in place of `if`, and scan or while_loop in place of a loop that depends on it."
            + " Call SciPy through graph.call(f, ...)." * self.stage.is_public,
        )

    def observe(self) -> Any:
        outer = self.stage.outside(self)
        return self.concrete() if outer is None else observe(outer)

    def escape(self, how: str) -> Any:
        if self.stage.is_public and self.op is not constant:
            raise UnsupportedError(
                f"{self!r} was {how}, but it has no value until the graph runs.",
                "run this code through graph.call(f, ...), or fetch the value with Session.run.",
            )
        outer = self.stage.outside(self)
        return self.concrete() if outer is None else outer.escape(how) if isinstance(outer, Value) else outer

    def may_vary(self) -> bool:
        return self.stage.may_vary(self)

    def assume(self, expected: bool) -> bool:
        # Nothing will check an assumption, so the caller has to provide for the case that it did not expect.
        return not expected

    @property
    def name(self) -> str:
        """Only the nodes of a public graph have one."""
        return self.stage.name_of(self)  # type: ignore[attr-defined]

    def describe(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __repr__(self) -> str:
        return (
            f"<node {self.name!r}: {self.describe()}>"
            if self.stage.is_public
            else f"<{self.op.name} node: {self.describe()}>"
        )


class Results(Node):
    """The node of an op with several results. It is no array: only `output` nodes read it, one for each of `specs`."""

    __slots__ = ("specs",)
    specs: tuple[Spec, ...]


def as_operand(node: Node) -> Any:
    """What `op.infer` and `op.dtypes` should see: a constant's own value, as a Python scalar promotes weakly."""
    return node.params["value"] if node.op is constant else node


def is_weak(node: Node) -> bool:
    """Whether the node is a Python number."""
    return node.op is constant and type(node.params["value"]) in PYTHON_NUMBERS


def is_smooth(node: Node) -> bool:
    """Whether a derivative can pass through the node."""
    return node.op.differentiable and (node.dtype is None or node.dtype.kind in "fc")


def topological_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and their ancestors, each after its inputs. Nodes in `known` are neither listed nor entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen and node not in known:
                seen.add(node)
                stack.append((node, iter(node.inputs)))  # type: ignore[arg-type]
                break
        else:
            order.append(stack.pop()[0])  # type: ignore[arg-type]
    order.pop()
    return order
