"""Errors for routes that would drop a gradient. They are remembered, so that an `except` cannot hide one."""

from __future__ import annotations

from contextvars import ContextVar, Token
from typing import TypeVar

from gradients import Error, LostGradientError
from gradients.errors import Site

E = TypeVar("E", bound=Error)

raised: ContextVar[list[Error] | None] = ContextVar("raised", default=None)

_FIX = (
    "if the value goes to compiled code, give that function a rule with gradients.register or custom_gradient. If it "
    "is meant as a constant, pass it through stop_gradient(...). Directly in a `with Tape()` block, run this code "
    "through tape.call(f, ...)."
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

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        raised.reset(self.token)
        if self.errors and (error is None or (isinstance(error, Exception) and not isinstance(error, Error))):
            first = self.errors[0]
            self.errors.clear()
            raise first from None
