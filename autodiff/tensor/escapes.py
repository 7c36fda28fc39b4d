"""Errors for routes that would drop a gradient. They are remembered, so that an `except` cannot hide one."""

from __future__ import annotations

import os
import re
import traceback
from contextvars import ContextVar, Token
from typing import TypeVar

from gradients import Error, LostGradientError, UnsupportedError
from gradients.errors import IS_USER_FILE, Site

E = TypeVar("E", bound=Error)

raised: ContextVar[list[Error] | None] = ContextVar("raised", default=None)

_FIX = (
    "if this is, or calls, compiled code, wrap that function once with ad.by_differences(f), or give it Python that "
    "computes the same with gradients.substitute(f, python_function). If the value is meant as a constant, pass it "
    "through stop_gradient(...). Directly in a `with Tape()` block, run this code through tape.call(f, ...)."
)


def remember(error: E) -> E:
    """Return `error`, to be raised now and again when the enclosing `Watch` ends."""
    errors = raised.get()
    if errors is not None:
        errors.append(error)
    return error


def lost_gradient(how: str) -> LostGradientError:
    return remember(LostGradientError(f"A value being differentiated was {how}, which would drop its gradient.", _FIX))


def write_to_plain_array(site: Site | None = None) -> LostGradientError:
    cause = "A value being differentiated was written into a plain array that cannot hold its gradient."
    fix = (
        "allocate or copy that array inside the function, as an array of floats; in a `with Tape()` block, run that "
        "function through tape.call(f, ...). Only ad.grad and its kin can write into older arrays."
    )
    return remember(LostGradientError(cause, fix, site))


class Watch:
    """A block at whose end the first remembered error is raised, if it was swallowed or turned into another."""

    __slots__ = ("errors", "token")

    def __enter__(self) -> None:
        self.errors: list[Error] = []
        self.token: Token[list[Error] | None] = raised.set(self.errors)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        raised.reset(self.token)
        if self.errors and (error is None or (isinstance(error, Exception) and not isinstance(error, Error))):
            first = self.errors[0]
            self.errors.clear()
            raise first from None
        if (
            error is not None
            and type(error) in _RAW
            and _OUR_TYPES.search(str(error))
            and not _ORDINARY.search(str(error))
        ):
            raise _explained(error) from None


_RAW = (TypeError, NameError, ValueError)
_OUR_TYPES = re.compile(r"\bTensor\(|['.](Tensor|View)'|(not|got|type) (Tensor|View)\b")
_ORDINARY = re.compile("operand type|not supported between|not callable|multiply sequence|concatenate|indices must")


def _explained(error: BaseException) -> UnsupportedError:
    """An error about our own types, which plain values would not have raised. It can still be caught as it was."""
    sites = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_tb(error.__traceback__)]
    site = next(
        (site for site in reversed(sites) if os.path.exists(site[0].co_filename) and IS_USER_FILE[site[0].co_filename]),
        None,
    )
    return _CATCHABLE[type(error)](
        f"This line needs a true array or number, or its text, but got a value being differentiated ({error}).",
        "if no gradient is to pass here, use ad.stop_gradient(value). Otherwise compute with NumPy instead.",
        site,
    )


class UnsupportedTypeError(UnsupportedError, TypeError):
    pass


class UnsupportedValueError(UnsupportedError, ValueError):
    pass


_CATCHABLE: dict[type, type[UnsupportedError]] = {
    TypeError: UnsupportedTypeError,
    ValueError: UnsupportedValueError,
    NameError: UnsupportedError,
}
