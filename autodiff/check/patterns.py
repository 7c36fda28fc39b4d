"""The shape of a mistake: a sign, a constant factor, a transpose, a missing conjugate or a missing term.

Each guess is a whole error vector, and is held against every slope measured so far, so it costs no call of f. A
guess that explains them all also tells which of the entries not yet measured are wrong.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autodiff.check.layout import Layout
from autodiff.check.report import Entry
from autodiff.differences.line import Line
from autodiff.differences.locate import Reading
from autodiff.differences.problem import Array, Problem


class Pattern(NamedTuple):
    kind: str
    text: str
    error: Array | None = None  # The true gradient less the claim, if the pattern covers every entry.


class Guess(NamedTuple):
    kind: str
    text: str  # May mention {scale} and {factor}.
    error: Array
    scaled: bool  # Whether the error is known only up to a factor.


class Diagnoser:
    def __init__(self, problem: Problem, inputs: Layout, transposed: Array | None) -> None:
        """`transposed` is what the claim would have been with the Jacobian transposed, if that is square."""
        self.problem, self.inputs, self.transposed = problem, inputs, transposed
        # It is asked after every reading, and a line may hold a million entries.
        self._leaf, self._guessed = -1, list[Guess]()
        self._slopes: dict[Line, list[float]] = {}

    def explain(self, readings: list[Reading]) -> Pattern | None:
        """A pattern that accounts for every reading, if the readings are enough to rule out a coincidence."""
        suspects = [reading for reading in readings if reading.evidence > 30]
        if len(suspects) < 2:
            return None
        measured = np.array([reading.window.error for reading in readings])
        bars = np.array([5 * line.bar(window) + line.slack + 1e-4 * abs(window.error) for line, window in readings])
        leaf = self.inputs.leaf_of(int(suspects[-1].line.indices[0]))
        if leaf != self._leaf:
            self._leaf, self._guessed, self._slopes = leaf, list(self._guesses(leaf)), {}
        for line, _ in readings:
            if line not in self._slopes:
                self._slopes[line] = [np.sum(guess.error[line.indices] * line.direction) for guess in self._guessed]
        for guess, predicted in zip(self._guessed, np.transpose([self._slopes[line] for line, _ in readings]) / bars):
            if not predicted.any() or (guess.scaled and len(suspects) < 3):
                continue
            scale = (predicted @ (measured / bars)) / (predicted @ predicted) if guess.scaled else 1.0
            if np.all(np.abs(measured / bars - scale * predicted) < 1):
                return Pattern(guess.kind, guess.text.format(scale=scale, factor=1 + scale), scale * guess.error)
        return None

    def _guesses(self, leaf: int) -> Iterator[Guess]:
        inputs, g = self.inputs, self.problem.g
        leaves = inputs.split(g)
        if self.transposed is not None:
            yield Guess("transpose", "the claim is transposed", self.transposed - g, False)
        scopes: list[tuple[str, Array | float]] = [("", 1.0)]
        if len(leaves) > 1:
            mask = inputs.join([np.full(shape, (1 + 1j) * (at == leaf)) for at, shape in enumerate(inputs.shapes)])
            scopes.append((" for " + inputs.leaf_label("x", leaf).replace("{", "{{").replace("}", "}}"), mask))
        conjugate = inputs.join([a.conj() for a in leaves])
        wirtinger = (2 * conjugate - g) * (2 in inputs.widths)
        flipped = inputs.join([a.mT if a.ndim > 1 and a.shape[-1] == a.shape[-2] else a for a in leaves])
        ones = inputs.join([np.ones(shape) for shape in inputs.shapes])
        for where, scope in scopes:
            claim = f"the claim{where}"
            for guess in (
                Guess("sign", f"{claim} has the wrong sign", -2 * g, False),
                Guess("conjugate", f"{claim} is missing a complex conjugate", conjugate - g, False),
                Guess("conjugate", f"{claim} is dL/dz, where twice its conjugate is due", wirtinger, False),
                Guess("transpose", f"{claim} is transposed", flipped - g, False),
                Guess("factor", f"the true gradient is {{factor:.6g}} times {claim}", g, True),
                Guess("missing term", f"{claim} is missing the constant term {{scale:.6g}}", ones, True),
                Guess("missing term", f"{claim} is missing the term {{scale:.6g}} * x", self.problem.x, True),
            ):
                yield guess._replace(error=guess.error * scope)


def describe(entries: list[Entry]) -> Pattern | None:
    """What the wrong entries have in common, when no pattern covers the whole claim."""
    if not entries:
        return None
    claimed, measured, bars = np.array([(entry.claimed, entry.measured, 3 * entry.uncertainty) for entry in entries]).T
    errors = measured - claimed
    bars += 1e-4 * np.abs(errors)
    if not np.isfinite(claimed).all():
        return Pattern("not finite", "the claim is not finite there, as after a 0/0 or a 0 * inf")
    if not claimed.any():
        return Pattern("missing term", "the claim is zero there, so a term is missing")
    if np.all(np.abs(errors + 2 * claimed) <= bars):
        return Pattern("sign", "the claim has the wrong sign there")
    ratio = errors[0] / claimed[0]
    if abs(1 + ratio) > bars[0] / abs(claimed[0]) and np.all(np.abs(errors - ratio * claimed) <= 2 * bars):
        return Pattern("factor", f"the true slope there is {1 + ratio:.6g} times the claim")
    if np.all(np.abs(errors + claimed) <= bars):
        return Pattern("extra term", "f does not depend on these entries, so the claim has a term too many")
    return Pattern("missing term", "the errors are no multiple of the claim, so a term is missing or wrong")
