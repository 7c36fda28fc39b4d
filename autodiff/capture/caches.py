"""Hand-made caches that are keyed by closeness, as in `if np.allclose(x, self.last): return self.value`.

A hit gives a number that was computed earlier, and so has no gradient. Tests of convergence and assertions look much
the same, so a suspect is only noted as a tie, which the transform then confirms by a difference or refuses.
"""

import dis
import operator
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from autodiff.tensor.tensor import Tensor, wrap
from gradients import Traced
from gradients.arrays import as_array
from gradients.errors import user_site
from gradients.traced import may_vary, traced_within


@lru_cache(maxsize=1024)
def remembered(code: CodeType) -> frozenset[Any]:
    """The attributes, globals, outer variables and text keys that `code` assigns."""
    names, before = set(), None
    for x in dis.get_instructions(code):
        if x.opname in ("STORE_ATTR", "STORE_GLOBAL") or x.opname == "STORE_DEREF" and x.argval in code.co_freevars:
            names.add(x.argval)
        elif x.opname == "STORE_SUBSCR" and before and before.opname == "LOAD_CONST" and type(before.argval) is str:
            names.add(before.argval)
        before = x
    return frozenset(names)


def _probes_and_key(x: Any, y: Any) -> tuple[list[Any], Any]:
    """The differentiated values on one side, if the other side has none, and that other side."""
    if not all(isinstance(side, (Tensor, np.ndarray, float, list, tuple)) for side in (x, y)):
        return [], None
    left, right = (list(filter(may_vary, traced_within(side))) for side in (x, y))
    return ([], None) if left and right else (left, y) if left else (right, x)


def _note_equality(x: Any, y: Any) -> None:
    operator.eq(wrap(as_array(x)), wrap(as_array(y)))  # A comparison notes its own ties, also under `jit`.


def note_closeness(x: Any, y: Any, close: Any) -> None:
    """`close` is what a test of closeness gave for `x` and `y`."""
    probes, key = _probes_and_key(x, y)
    if not probes or (site := user_site()) is None or type(key) is float and key in site[0].co_consts:
        return
    if remembered(site[0]) and not isinstance(close, Traced):
        for probe in probes if np.all(close) else ():
            probe.note_tie()
    elif not (isinstance(key, Tensor) and key.passive):  # That was made during this call.
        _note_equality(x, y)


def note_distance(x: Any, y: Any) -> None:
    """`x - y` is about to decide a branch, and one of the two is something that the function remembers."""
    if _probes_and_key(x, y)[0]:
        _note_equality(x, y)
