"""`jit`: run a function as machine code, and get what the plain function would give.

Read `function.py` (which plan serves a call), then `planning.py` (how a plan is made).
"""

from autodiff.capture import watched  # noqa: F401  (Every trace needs these hooks.)
from autodiff.transforms.jit.function import Jitted, NotCompiledWarning, jit
from autodiff.transforms.jit.report import Explanation

__all__ = ["Explanation", "Jitted", "NotCompiledWarning", "jit"]
