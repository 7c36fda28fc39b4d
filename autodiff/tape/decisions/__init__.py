"""The screen: which of a run's decisions may have confined its path to a thin region round the point.

A recorded slope is that of the path which ran. It misleads if the point sits exactly on a wall of that path, or is
walled in on both sides. One near wall is chance. The screen looks at margins alone, and keeps few decisions:

    if v > 0               at v = 0              a tie
    if angle < 1e-12       at angle = 0          a guard that holds
    if f(mid) > 0          margins that halve    a search

Read `screen`. `tape.replay` then finds out whether they really flip nearby, and `transforms.decisions` what that
does to the derivative.
"""

from autodiff.tape.decisions.decision import Decision, Kind, as_numbers, unrecorded
from autodiff.tape.decisions.margins import NEGLIGIBLE, window
from autodiff.tape.decisions.screen import NAN_TESTS, SELECTING, Decisions

__all__ = [
    "Decision",
    "Decisions",
    "Kind",
    "NAN_TESTS",
    "NEGLIGIBLE",
    "SELECTING",
    "as_numbers",
    "unrecorded",
    "window",
]
