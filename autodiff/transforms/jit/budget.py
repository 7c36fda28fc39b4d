"""When another trace is worth its cost.

A trace costs as much as dozens or hundreds of calls on the tape. So a function gets a few for nothing, and must earn
the rest. Costs are estimated and not timed, so that a program takes the same course on every run.
"""

_FREE_PATHS = 3
_FREE_SIGNATURES = 8
_MOST_REWARDS = 64
_SETTLED = 32  # Compiled calls in a row.
_TRACING = 32  # What tracing and compiling cost, in calls on the tape,
_SETTING_UP = 12_000  # and on top of that, in ops on the tape.
_TAPE_CALL = 1 / 16  # What a call on the tape earns: a function may settle late, as when an optimiser converges.


class Budget:
    def __init__(self) -> None:
        self.work = 50.0  # What a call costs the tape, in ops on scalars, as of the latest plan.
        self._paths = 1
        self._signatures = 0
        self._rewards = 0
        self._bought = 0  # Each trace that is bought doubles the price.
        self._savings = 0.0

    def allows(self, compiled: int, on_tape: int, new_path: bool) -> bool:
        """Whether to trace a call that no plan serves, given how the calls since the last such question have run."""
        self._savings += compiled + on_tape * _TAPE_CALL
        # Data that wander between many paths stay on one for a few calls by chance.
        if compiled >= (_SETTLED if new_path else 2) and self._rewards < _MOST_REWARDS:
            self._rewards += 1
        elif new_path and self._paths < _FREE_PATHS:
            self._paths += 1
        elif not new_path and self._signatures < _FREE_SIGNATURES:
            self._signatures += 1
        elif self._savings >= (_TRACING + _SETTING_UP / self.work) * 2**self._bought:
            self._savings, self._bought = 0.0, self._bought + 1
        else:
            return False
        return True
