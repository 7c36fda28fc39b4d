"""What the layers above the table need to know about an op. Each is a keyword of the op's declaration."""

from __future__ import annotations


class Traits:
    """The defaults are what is safe to assume of an op that says nothing. A family may have others."""

    jumps: bool = False
    """The result is discontinuous in a float operand, as for `floor`. By default, whether it passes no gradient."""
    pure: bool = True
    """It runs no Python of the user's, so it may be repeated, dropped, or tried on made-up numbers."""
    kernel: str | None = None
    """For an opaque op, the name under which the compiler may have machine code for it. Users' ops have none."""
    may_fail: bool = False
    """It raises for some values of its operands: a singular matrix, an index out of bounds."""
    view: bool = False
    """Given one operand, NumPy returns a view of it."""
    keeps_order: bool = False
    """Operands in C order give a result in C order."""
    keeps_integers: bool = False
    """Floats that are whole numbers give whole numbers."""
    cheap: bool = False
    """Computing the result again costs about as much as loading it from memory."""
    scales: bool = False
    """A constant zero among its operands can cut another operand off from the result, as in a product."""
    root: int = 0
    """Nonzero if it is continuous where its slope is infinite: 2 if it always has such a point, 1 if it may."""

    # How Python's own numbers depart from NumPy's under the operator of this op.

    python_raises: bool = False
    """Python raises where NumPy gives an infinity or NaN, as in `1 / 0`."""
    python_counts_bools: bool = False
    """Python takes booleans for the integers 0 and 1, where NumPy keeps them boolean or refuses them."""
    python_grows: bool = False
    """A Python int can outgrow 64 bits."""

    def set_traits(self, **traits: bool | int | str | None) -> None:
        for name, value in traits.items():
            if name not in Traits.__annotations__:
                raise TypeError(f"an op has no trait {name!r}")
            setattr(self, name, value)
