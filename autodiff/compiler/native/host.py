"""The facts about this processor that shape generated code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from gradients.lazy import cached_property


@dataclass(frozen=True)
class Host:
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @cached_property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.x86 and not self.has("avx512f") else 32

    @property
    def fma(self) -> bool:
        """Whether a fused multiply-add is one instruction, rather than a slow call."""
        return self.has("fma") or not self.x86

    def lanes(self, dtype: DTypeLike) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize


_target: ContextVar[Host | None] = ContextVar("target", default=None)


def host() -> Host:
    """The processor that code is being generated for."""
    return _target.get() or _own()


@contextmanager
def targeting(target: Host) -> Iterator[None]:
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


@cache
def _own() -> Host:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then the processor's name implies them.
        features = ""
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
