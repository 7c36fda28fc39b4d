"""When another trace is worth its cost, which is that of hundreds of calls on the tape.

A function gets a few for nothing, and one more for each plan that has been put to use. Past those it has to wait, twice
as long each time. Calls are counted and not timed, so that a program takes the same course on every run.
"""

_FREE = 8  # In traces for new shapes or settings.
_PATH = 3  # What one for a new path costs: data that have left two paths tend to leave the next as well.
_MOST_EARNED = 64
_SETTLED = 32  # The calls in a row after which a path is not being kept to by chance.


class Budget:
    def __init__(self) -> None:
        self._left, self._earned = _FREE, 0
        self._calls, self._wait = 0, 256

    def allows(self, streak: int, is_path: bool) -> bool:
        """Whether to trace a call that no plan serves, after `streak` calls that one did."""
        cost = _PATH if is_path else 1
        if streak >= (_SETTLED if is_path else 2) and self._earned < _MOST_EARNED:
            self._earned += 1
        elif cost <= self._left:
            self._left -= cost
        else:
            return self.has_waited(streak + 1)
        return True

    def has_waited(self, calls: int = 1) -> bool:
        self._calls += calls
        if is_over := self._calls >= self._wait:
            self._calls, self._wait = 0, 2 * self._wait
        return is_over
