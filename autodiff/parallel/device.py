"""The device as users hold it: values in, values out, and the collectives between its components."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.parallel.errors import DeviceError
from autodiff.parallel.packed import Packed
from autodiff.parallel.shards import is_from_dask
from autodiff.parallel.summing import outline, pairwise
from autodiff.parallel.threads import Threads
from autodiff.tape.boundary import numeric
from autodiff.tape.recording import State, Taped
from autodiff.tape.variable import present
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import children, with_children
from gradients import Traced
from gradients.arrays import PYTHON_NUMBERS


def _is_literal(x: object) -> bool:
    return type(x) in PYTHON_NUMBERS or (type(x) is list and bool(x) and all(map(_is_literal, x)))


def _branches(x: object) -> list[Any] | None:
    """A packed tensor is a leaf here, and so is a list of Python numbers, which stands for an array."""
    return None if isinstance(x, Traced) or _is_literal(x) else children(x)


def _for_user(part: object) -> Any:
    # A tape that is closed but has not given its gradient yet may still be asked about this value.
    while type(part) is Taped and part.recording.state is State.FINISHED:
        part = part.data
    return Tensor(part) if isinstance(part, Traced) else np.array(part)[()]


class ParallelDevice:
    """Components that run the same ops on their own values. `len(device)` counts them.

    Args:
        components: A number of threads, or a `dask.distributed.Client`, whose workers are the components.
        workers: With a client, the addresses of the workers to use. One may be named twice.
    """

    def __init__(self, components: object, workers: Sequence[str] | None = None) -> None:
        self.backend: Any
        if is_from_dask(components) and hasattr(components, "submit"):
            from autodiff.parallel.cluster import Cluster  # Dask is optional.

            self.backend = Cluster(components, workers)
        elif isinstance(components, numbers.Integral) and int(components) > 0 and workers is None:
            self.backend = Threads(int(components))
        else:
            raise DeviceError(
                f"A ParallelDevice cannot be made of {components!r}{'' if workers is None else ' and workers'}.",
                "give it a positive number of threads, or a dask.distributed.Client.",
            )

    def __len__(self) -> int:
        return self.backend.count

    def __repr__(self) -> str:
        return f"<ParallelDevice of {len(self)} on {type(self.backend).__name__.lower()} at {id(self):#x}>"

    def __reduce__(self) -> Any:
        raise DeviceError(
            "A ParallelDevice, or a value packed on one, cannot be pickled: its components stay where they are.",
            "send the unpacked values, and make a device in the process that needs one.",
        )

    def pack(self, parts: Sequence[Any]) -> Any:
        """One tensor that holds a copy of `parts[i]` on component `i`. Parts that are containers give a container."""
        if isinstance(parts, Tensor):
            self._part(0, parts)
        given = list(parts) if np.iterable(parts) and not isinstance(parts, dict) else [parts]
        if len(given) != len(self):
            raise DeviceError(
                f"pack was given {len(given)} value{'s' * (len(given) != 1)} for {len(self)} components.",
                "give it a list with one value for each.",
            )
        first, branches = given[0], _branches(given[0])
        for at, x in enumerate(given):
            if outline(x, _branches(x)) != outline(first, branches):
                raise DeviceError(
                    f"Values 0 and {at} given to pack differ in structure.", "give all the same containers and keys."
                )
        if branches is not None:
            rows = [[x[key] for key in first] if isinstance(x, dict) else children(x) or [] for x in given]
            return with_children(first, list(map(self.pack, zip(*rows))))
        values = [self._part(at, x) for at, x in enumerate(given)]
        for at, value in enumerate(values):
            if value.dtype != values[0].dtype:
                raise DeviceError(
                    f"Value {at} given to pack has dtype {value.dtype}, but value 0 has {values[0].dtype}.",
                    "convert them to one dtype.",
                )
        return Tensor(Packed(self, values))

    def _part(self, position: int, x: object) -> Any:
        value = numeric(x, f"Value {position} given to pack")
        if type(value) is Packed and self in value.within:
            raise DeviceError(
                f"Value {position} given to pack is already packed on this device.", "use it as it is, or unpack it."
            )
        value = present(value)
        return value if isinstance(value, Traced) else np.array(value)[()]

    def _own(self, x: object, caller: str) -> Packed:
        value = x.value if isinstance(x, Tensor) else x
        if type(value) is not Packed:
            raise DeviceError(
                f"{caller} was given a {x.__class__.__name__} that is not packed.", "make it with device.pack(...)."
            )
        if value.owner is not self:
            raise DeviceError(
                f"{caller} of {self} was given a value of another device, {value.owner}.", "use that device."
            )
        return value

    def unpack(self, packed: object) -> list[Any]:
        """The value of each component, in order. A container of packed tensors gives a container for each."""
        branches = _branches(packed)
        if branches is None:
            return list(map(_for_user, self._own(packed, "unpack").parts))
        columns = list(map(self.unpack, branches))
        return [with_children(packed, [column[at] for column in columns]) for at in range(len(self))]

    def _collective(self, name: str, packed: object, combine: Callable[[Packed], Any]) -> Any:
        branches = _branches(packed)
        if branches is None:
            return Tensor(Packed(self, [combine(self._own(packed, name))] * len(self)))
        return with_children(packed, [self._collective(name, branch, combine) for branch in branches])

    def _reduce(self, name: str, packed: object, function: Callable[[Any, Any], Any]) -> Any:
        def combine(value: Packed) -> Any:
            if len(set(shapes := [x.shape for x in value.parts])) > 1:
                raise DeviceError(
                    f"{name} needs components of one shape, not {shapes}.", "reduce each to a common shape first."
                )
            return pairwise(function, value.parts)

        return self._collective(name, packed, combine)

    def all_sum(self, packed: object) -> Any:
        """The sum over components, on every component. It takes containers of packed tensors too."""
        return self._reduce("all_sum", packed, operator.add)

    def all_prod(self, packed: object) -> Any:
        """The product over components, on every component."""
        return self._reduce("all_prod", packed, operator.mul)

    def broadcast(self, packed: object, source: int = 0) -> Any:
        """The value of component `source`, on every component."""
        if not isinstance(source, numbers.Integral) or not 0 <= source < len(self):
            raise DeviceError(f"There is no component {source!r}.", f"choose one from 0 to {len(self) - 1}.")
        return self._collective("broadcast", packed, lambda value: value.parts[source])

    def index(self) -> Any:
        """Each component's own number."""
        return self.pack(range(len(self)))
