"""The operators of a traced value, for type checkers. `value` and `operators` make the methods from the table."""

from typing import TYPE_CHECKING, Any

from gradients import Traced

if not TYPE_CHECKING:
    WithOperators = Traced
else:

    class WithOperators(Traced):
        """A result is a tensor, an array or a scalar, by what the operands hold."""

        def _binary(self, other: object) -> Any: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rmatmul__ = __rpow__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary

        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
