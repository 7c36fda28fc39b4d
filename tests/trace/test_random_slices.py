"""Random loops over slices with random ends, held against NumPy and the tape. They may be unrolled, but never wrong."""

import random
import warnings

import numpy as np
import pytest

import autodiff as ad
from autodiff.graph.control import scan, undo

N = 11


class Program:
    """Source for `f(x)`, which changes a matrix `a` and a vector `v` in place."""

    def __init__(self, seed):
        self.random, self.counters = random.Random(seed), []
        lines = ["a, v, total = x.copy(), x[0] ** 2, 0.0", *self.loop(), "return total + np.sum(np.sin(a)) + v @ v"]
        self.source = "\n    ".join(["def f(x):", *lines])

    def pick(self, *options):
        return self.random.choice(options)

    def loop(self):
        outer = self.counters[-1:] or [None]
        ends = ["N", "1, N", "N - 1, -1, -1", "0, N, 2"] + [f"{i}" for i in self.counters]
        ends += [form.format(i) for i in outer if i for form in ("{0} + 1, N", "TABLE[{0}]", "{0}, 0, -2")]
        head = f"for {(name := 'ijk'[len(self.counters)])} in range({self.pick(*ends)}):"
        self.counters.append(name)
        body = [line for _ in range(self.random.randint(1, 3)) for line in self.statement()]
        self.counters.pop()
        return [head, *(f"    {line}" for line in body)]

    def index(self):
        i = self.pick(*self.counters)
        return self.pick(i, i, f"{i} - 1", f"N - 1 - {i}", f"TABLE[{i}]", "2", "-1")

    def span(self):
        def end():
            i = self.pick(*self.counters)
            return self.pick("", "", i, i, f"{i} + 1", f"{i} + 4", f"{i} - 3", f"-{i}", f"2 * {i}", f"TABLE[{i}]", "3")

        return f"{end()}:{end()}{self.pick('', '', '', ':2', ':-1', ':-3')}"

    def part(self, span):
        return self.pick(
            f"v[{span}]", f"a[{self.index()}, {span}]", f"a[{span}, {self.index()}]", f"a[{self.index()}][{span}]"
        )

    def vector(self, span, depth=2):
        if not depth:
            return self.pick(self.part(span), f"x[{span}, 1]", f"v[TABLE[{span}]]", f"{self.part(span)}[::-1]")
        x, y, other = self.vector(span, depth - 1), self.vector(span, depth - 1), self.span()
        return self.pick(
            f"np.log(1e-3 + {x} ** 2) / 9",
            f"{x} * {self.scalar(0)}",
            f"({x} / np.sqrt({y} ** 2 + 0.5))",
            f"np.where({x} > 0.4, {y}, {self.scalar(0)})",
            f"np.cumsum({x}) / 9",
            f"(a[{span}, {other}] @ {self.vector(other, 0)}) / 9",
            f"np.sum({x}[:, None] * {self.vector(other, 0)}, axis=1) / 9" if x[-1] in ")]" else x,
        ).join("()")

    def scalar(self, depth=1):
        if not depth:
            return self.pick(f"v[{self.index()}]", f"a[{self.index()}, {self.index()}]", "np.sin(total)")
        span = self.span()
        x, y = self.vector(span, 1), self.vector(span, 1)
        return self.pick(
            f"({x} @ {y})", f"np.sum({x}[{self.span()}])", f"len({x}) / 9", f"np.sum(a[{span}, {self.span()}] ** 2)"
        )

    def statement(self):
        span, other = self.span(), self.span()
        kind = self.random.randrange(9 if len(self.counters) < 2 else 7)
        if kind < 2:
            return [f"{self.part(span)} {self.pick('=', '+=', '*=')} np.sin({self.vector(span)})"]
        if kind == 2:
            return [f"a[{span}, {other}] -= np.outer({self.vector(span, 0)}, np.cos({self.vector(other, 0)})) / 9"]
        if kind == 3:
            target = self.pick(f"v[{self.index()}]", f"a[{self.index()}, {self.index()}]", self.part(span))
            return [f"{target} = np.cos({self.scalar()})"]
        if kind == 4:
            return [f"total += np.tanh({self.scalar()})"]
        if kind == 5:
            return [f"row = {self.part(span)}", f"v[TABLE[{span}]] = np.sin(row)", f"row[{other}] *= 0.9"]
        if kind == 6:
            return [f"if {self.scalar(0)} > 0.5:", *(f"    {line}" for line in self.statement())]
        return self.loop()


def check(seed):
    program, generator = Program(seed), np.random.default_rng(seed)
    scope = {"np": np, "N": N, "TABLE": generator.integers(0, N, N)}
    exec(compile(program.source, f"<program {seed}>", "exec"), scope)
    f = scope["f"]
    fast = ad.jit(ad.value_and_grad(f))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ad.NotCompiledWarning)
        for x in generator.uniform(0.1, 1, (2, N, N)):
            (value, gradient), wanted = fast(x), ad.grad(f)(x)
            np.testing.assert_allclose(value, f(x), rtol=1e-7, err_msg=program.source)
            np.testing.assert_allclose(
                gradient, wanted, rtol=1e-6, atol=1e-7 * np.max(np.abs(wanted)), err_msg=program.source
            )


@pytest.mark.parametrize("seed", [*range(9), 86])
def test_random_slices(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(undo, "SMALLEST_RESTORED", 1)
        monkeypatch.setattr(scan, "MEMORY_BUDGET", 4000)
    check(seed)
