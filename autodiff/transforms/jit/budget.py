"""When another trace is worth its cost.

A trace costs as much as dozens of calls on the tape. So a function gets a few for nothing, and must earn the rest.
"""

_FREE_PATHS = 3
_FREE_SIGNATURES = 8
_MOST_REWARDS = 64
_FIRST_PRICE = 32  # In compiled calls. Each trace that is bought doubles it.
_TAPE_CALL = 1 / 16  # What a call on the tape earns: a function may settle late, as when an optimiser converges.


class Budget:
    def __init__(self) -> None:
        self._paths = 1
        self._signatures = 0
        self._rewards = 0
        self._price = _FIRST_PRICE
        self._savings = 0.0

    def allows(self, streak: int, new_path: bool) -> bool:
        """Whether to trace a call that no plan serves. `streak` calls have run compiled since the last such call."""
        self._savings += streak + _TAPE_CALL
        # Data that wander between many paths stay on one for a few calls by chance.
        if streak >= (_FIRST_PRICE if new_path else 2) and self._rewards < _MOST_REWARDS:
            self._rewards += 1
        elif new_path and self._paths < _FREE_PATHS:
            self._paths += 1
        elif not new_path and self._signatures < _FREE_SIGNATURES:
            self._signatures += 1
        elif self._savings >= self._price:
            self._savings, self._price = 0.0, 2 * self._price
        else:
            return False
        return True
