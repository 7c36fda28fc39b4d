"""The residual f(p) - f(x) - g.(p - x) along one line through x. Its slope is zero if the claim g is right.

Steps lie on a ladder: rung k is about 2**k times the line's direction. A window is a quartic fitted through x and
three neighbouring rungs; what the quartic misses measures noise and truncation together, and gives the error bar.
"""

from dataclasses import dataclass

import numpy as np

from autodiff.differences.problem import Array, Problem, median, norm

SIGNIFICANT = 8  # Error bars. At 3 an edge like x**1.5 gives false alarms; at 30 small float32 errors are missed.
CLEAN = 10  # A misfit within this many roundings leaves nothing to find at smaller steps.


@dataclass
class Window:
    """One estimate of the residual's slope."""

    rung: float
    step: float
    error: float
    gain: float  # The standard error of the slope per unit of noise in f.
    misfit: float
    rounding: float
    dismissed: bool = False  # Its disagreement with the claim has been traced to something other than the claim.

    @property
    def clean(self) -> bool:
        return self.misfit <= CLEAN * self.rounding


class Line:
    """The points x + t * direction, where `direction` moves only the entries `indices`."""

    def __init__(
        self, problem: Problem, indices: Array, direction: Array, *, one_sided: bool = False, noise: float = 0.0
    ) -> None:
        self.problem, self.indices, self.direction, self.one_sided = problem, indices, direction, one_sided
        self.noise = noise  # Known from elsewhere: the height of a jump, or the misfit of a wider line.
        self.windows: dict[float, Window | None] = {}
        self._samples: dict[float, tuple[float, float]] = {0.0: (0.0, 0.0)}
        self._bends: dict[float, float] = {}
        self._sides = (1,) if one_sided else (1, -1)
        size = np.abs(direction)
        self.span = float(np.min(problem.length[indices] / size))  # The step that moves an entry by its own length.
        self.finest = float(np.max(problem.spacing[indices] / size))  # The step that moves every entry by an ulp.
        self.bottom = int(np.ceil(np.log2(max(64 * self.finest, 2.0**-300))))
        self.top = max(int(np.floor(np.log2(0.7 * self.span))), self.bottom)
        self._rounding = problem.rounding(indices)
        self._leverage = median(np.abs(problem.x[indices]) / size)
        self.say = float(np.max(problem.size[indices] * size))  # The largest slope that one entry is claimed to have.
        self.slack = float(np.max(problem.slack(indices) * size))

    def part(self, positions: Array | slice, noise: float = 0.0) -> "Line":
        """The same line with only some of its entries moving."""
        indices, direction = self.indices[positions], self.direction[positions]
        return Line(self.problem, indices, direction, one_sided=self.one_sided, noise=noise)

    @staticmethod
    def step(rung: float) -> float:
        # Irrational jitter keeps the ladder from resonating with a period or a grid of f's.
        return 2.0**rung * (0.85 + 0.15 * (rung * 0.6180339887 % 1))

    def residual(self, t: float) -> float:
        if t not in self._samples:
            self._samples[t] = self.problem.residual(self.indices, t * self.direction)
        return self._samples[t][0]

    def nodes(self, rung: float) -> list[float]:
        """The six steps of the window whose widest rung is `rung`."""
        return [self.step(rung - down) * side for down in range(3) for side in (1, 0.73 if self.one_sided else -1)]

    def chord(self, t: float) -> float:
        """The residual's mean slope out to step `t`."""
        return self.residual(t) / t if self.one_sided else (self.residual(t) - self.residual(-t)) / (2 * t)

    def bends(self, start: float, end: float) -> tuple[Array, Array]:
        """How the claim's slope has changed at Gauss nodes between two steps (on both sides), and their weights."""
        nodes, weights = np.polynomial.legendre.leggauss(6 if end - start > self.span / 100 else 2)
        steps = np.outer(self._sides, start + (end - start) * (nodes + 1) / 2)
        for t in set(steps.flat) - self._bends.keys():
            self._bends[t] = float(self.problem.claim_change(self.indices, t * self.direction) @ self.direction)
        return np.mean([[self._bends[t] for t in side] for side in steps], axis=0), weights / 2

    def excess(self, start: float, end: float, error: float = 0.0) -> float:
        """How much f changes between two steps, beyond the integral of the claim plus `error`."""
        change = np.mean([side * (self.residual(side * end) - self.residual(side * start)) for side in self._sides])
        return float(change - (np.dot(*self.bends(start, end)) + error) * (end - start))

    def change(self, t: float) -> float:
        self.residual(t)
        return self._samples[t][1]

    def is_flat(self, window: Window) -> bool:
        return not any(self.change(side * window.step) for side in self._sides)

    def note_jump(self, height: float) -> None:
        self.noise = max(self.noise, height / 3)
        self.problem.note_jump(height)

    def window(self, rung: float) -> Window | None:
        """The window at `rung`, or None if it leaves the domain of f."""
        if rung not in self.windows:
            nodes = self.nodes(rung)
            inside = all(np.isfinite(self.residual(t)) for t in nodes)
            self.windows[rung] = self._fit(rung, nodes) if inside else None
        return self.windows[rung]

    def pair(self, rung: float) -> Window:
        """A cheaper window of one rung, for when the noise is known and curvature does not matter."""
        t = self.step(rung)
        return Window(rung, t, self.chord(t), 1 / t, 0.0, self._rounding)

    def _fit(self, rung: float, nodes: list[float]) -> Window:
        step = nodes[0]
        powers = np.vander(np.array([0.0, *nodes]) / step, 5, increasing=True)
        residuals, changes = np.array([self._samples[t] for t in (0.0, *nodes)]).T
        solver = np.linalg.pinv(powers)
        coefficients = solver @ residuals
        misfit = norm(residuals - powers @ coefficients) / np.sqrt(2)
        # Where the slope at x is zero, the slope that the window reaches still carries the rounding of x.
        reached = np.max(np.abs(changes)) * (1 + self._leverage / step) + np.max(np.abs(residuals))
        rounding = max(self._rounding, self.problem.precision.eps / 2 * reached, 5e-324)
        return Window(rung, step, coefficients[1] / step, norm(solver[1]) / step, misfit, rounding)

    def fitted(self) -> list[Window]:
        """The windows so far, finest first."""
        return [window for _, window in sorted(self.windows.items()) if window is not None]

    def noise_in(self, window: Window) -> float:
        """Noise seen at a fine step is still there at a coarse one, even if that fit hides it by chance."""
        finer = [other.misfit for other in self.fitted() if other.rung < window.rung]
        return max(self.noise, self.problem.jump / 3, window.rounding, window.misfit, *finer)

    def bar(self, window: Window) -> float:
        bar = self.noise_in(window) * window.gain
        return max(bar, abs(window.error) / 3) if window.dismissed else bar

    def resolution(self, window: Window) -> float:
        """The largest error in the claim's slope that this window leaves possible."""
        # Truncation is a bias, and a larger one than its misfit suggests.
        return abs(window.error) + (3 if window.clean else 5) * self.bar(window)

    def evidence(self, window: Window) -> float:
        """By how many error bars the window contradicts the claim."""
        return max(abs(window.error) - self.slack, 0.0) / max(self.bar(window), 5e-324)

    def suspect(self, window: Window) -> bool:
        return self.evidence(window) > SIGNIFICANT

    def search(self, goal: float, *, trust_claim: bool = True) -> Window | None:
        """The window that most contradicts the claim, or else one that resolves `goal`, or else the sharpest.

        Without `trust_claim` there is no claim to contradict, and only the error bar counts.
        """
        self._descend()
        while windows := self.fitted():
            worst, best = max(windows, key=self.evidence), min(windows, key=self.bar)
            if trust_claim and self.suspect(worst):
                return worst
            hemmed_in = any(rung > best.rung for rung in self.windows)
            near_enough = goal * (1 if len(windows) == 1 else 30 if hemmed_in and goal < self.say * 1e-4 else 5)
            if self.resolution(best) <= near_enough or (rung := self._next_rung(best, goal)) in self.windows:
                return best
            self.window(rung)
        return None

    def _descend(self) -> None:
        """Shorten the step until only rounding is left: no coarser window can rule out a ripple or a kink."""
        rung: float = min(self.windows, default=min(max(0, self.bottom), self.top))
        stride = self.problem.precision.stride
        while True:
            window = self.window(rung)
            if (window and window.clean) or rung <= self.bottom or len(self.fitted()) > 6:
                return
            outside = len(self.windows) - len(self.fitted())
            rung = max(rung - stride * (1 if window else outside), self.bottom)

    def _next_rung(self, best: Window, goal: float) -> float:
        """Climb while the bar improves, then close in on the best rung from both sides, and stay there."""
        twins = [other.rung for other in self.fitted() if other.rung <= best.rung + 0.5]  # A witness bars no way.
        above = min((rung for rung in self.windows if rung > best.rung and rung not in twins), default=None)
        below = max((rung for rung in self.windows if rung < best.rung), default=best.rung)
        shortfall = np.log2(self.resolution(best)) - np.log2(max(goal, 5e-324))
        truncated = best.dismissed or (not best.clean and best.misfit > 4 * self._noise_below(best))
        if above is None and best.rung < self.top and not (truncated and best.rung - below > 2):
            return min(best.rung + int(np.clip(shortfall + 2, 2, 10)), self.top)
        # Close to the goal, a factor of two is not worth more calls.
        precision = self.problem.precision
        widest = 1 if self.resolution(best) > goal * precision.enough / precision.goal else 3
        if truncated and best.rung - below > min(widest, 2):
            return best.rung - max((best.rung - below) // 3, 1)
        if above is not None and above - best.rung > widest:
            return best.rung + max((above - best.rung) // 2, 1)
        return best.rung

    def _noise_below(self, window: Window) -> float:
        return max(
            [self.noise, self.problem.jump / 3, *(other.misfit for other in self.fitted() if other.rung < window.rung)]
        )


def aim(problem: Problem, indices: Array) -> Line:
    """A random line on which each entry has an equal say, and whose first rung just beats rounding.

    Short steps dodge kinks, edges and oscillation. Entries too small to have their say at such a step are capped,
    and come back later in a group of their own.
    """
    precision, length = problem.precision, problem.length[indices]
    rounding = problem.rounding(indices) or precision.eps * problem.typical
    sizes = np.abs(problem.g[indices]) * length
    relative = np.full(len(indices), np.inf)
    np.divide(60 * rounding / precision.goal, sizes, out=relative, where=sizes > 0)
    wanted = relative[np.isfinite(relative)]
    cap = max(100 * precision.goal if precision.eps < 1e-10 else 0.01, 30 * median(wanted) if wanted.size else 0)
    relative = np.minimum(relative, cap)
    relative *= min(1.0, 0.1 / np.max(relative))
    size = np.maximum(relative * length, np.maximum(256 * problem.spacing[indices], 1e-300))
    return Line(problem, indices, size * problem.signs(len(indices)))
