"""The table of operations, each declared once. Start reading at `op`, then `declare` and `base.smooth`."""

from gradients import base
from gradients.custom import register
from gradients.errors import Error, LostGradientError, NaNGradientError, NoRuleError, UnsupportedError
from gradients.keys import INDEX
from gradients.op import Op
from gradients.registry import Entry, find, lookup, table
from gradients.substitution import substitute
from gradients.traced import Spec, Traced, new_level

__all__ = [
    "INDEX",
    "Entry",
    "Error",
    "LostGradientError",
    "NaNGradientError",
    "NoRuleError",
    "Op",
    "Spec",
    "Traced",
    "UnsupportedError",
    "base",
    "find",
    "lookup",
    "new_level",
    "register",
    "substitute",
    "table",
]
