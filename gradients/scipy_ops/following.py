"""Entries that lean on SciPy's own Python, which capture follows. They all get the mutable tensors themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from gradients.arguments import F, converting
from gradients.declare import composite
from gradients.private import Missing
from gradients.registry import Entry, Sample, add, find
from gradients.traced import traced_within

FOLLOWERS: list[Callable[..., Any]] = []
"""The one way up from the table: `autodiff.capture` puts here how it runs Python so that its calls reach the table."""


def follow(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as captured code would. A Python function runs as its twin, even if it has an entry."""
    return FOLLOWERS[0](function, *args, **kwargs)


def call_method(method: Any, *args: Any) -> Any:
    """Call a bound method by the entry of its function, or else follow it."""
    entry = find(method.__func__) if type(method) is MethodType else None
    return entry.call(method.__self__, *args) if entry else follow(method, *args)


def followed(function: Any, sample: Sample) -> None:
    """Enter a function whose own Python reaches only ops of the table, so that it is tested and listed like them."""

    @composite(function, handles=True, sample=sample)
    def call(*args: Any, **kwargs: Any) -> Any:
        return follow(function, *args, **kwargs)


def beneath(*functions: Any, always: bool = False) -> Callable[[F], F]:
    """Stand in for something that followed code reaches: a method, or a compiled call that fills its arguments.

    Such an entry has no sample, and is tested through the public functions above it. `always` is for one whose
    tensors may all lie within an object.
    """

    def declare(body: F) -> F:
        call = converting(body)
        for function in functions:
            own = getattr(function, "__qualname__", function.__name__)
            name = f"{getattr(function, '__module__', None) or 'scipy'}.{own}"
            add(Entry(function, name, call, "internal", handles=True, always=always))
        return call

    return declare


def on_values(body: F) -> F:
    """Have `body` run on the values of the tensors that it is given, as a composite does.

    A comparison of tensors is taken for a decision of the user's, which may have to be confirmed by running their
    function again. One within a formula that is known to be right on both sides is not.
    """
    entry = Entry(body, body.__name__, body, "internal", always=True)

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        top = max(traced_within((args, kwargs)), key=lambda x: x.level, default=None)
        return body(*args, **kwargs) if top is None else top.call_known(entry, args, kwargs)

    return call  # type: ignore[return-value]


def redirect(compiled: Any, source: Any) -> None:
    """Follow `source`, which is SciPy's Python version of `compiled`, in its place."""
    if type(source) is not Missing:
        beneath(compiled)(lambda *args, **kwargs: follow(source, *args, **kwargs))
