"""Random programs: the plain function, finite differences, the tape, `jit` and `Session` must agree, call after call.

Between calls the argument and all that the function captures change, so branches flip and trip counts differ.
pytest runs a few fixed seeds. As a script, this file runs fresh ones for some minutes, or shows one program:

    python tests/transforms/jit/test_random_programs.py --minutes 60
    python tests/transforms/jit/test_random_programs.py --seed 12345

Their arrays and loops are tiny, so every other program runs with the thresholds of size set to 1.
"""

import argparse
import contextlib
import importlib
import io
import os
import random
import re
import sys
import tempfile
import textwrap
import time
import traceback
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import pytest

import autodiff as ad
from autodiff.transforms.jit import NotCompiledWarning

MODULE = """\
import bisect
import math
import numpy as np
from scipy import special
import autodiff as ad

class Box:
    def __init__(self, level):
        self.level = level
    def mix(self, y):
        self.level = 0.5 * self.level + 0.4 * y
        return self.level
    @property
    def half(self):
        return self.level / 2

def lookup(y):
    for j in range(len(knots) - 1):
        if y < knots[j + 1]:
            return data[j] + 0.3 * (y - knots[j])
    return 0.5 * np.sin(y)

def place(y):
    j = 0
    while j < 3 and y > knots[j]:
        j += 1
    return j

def ramp(y, low=-0.31):
    if y < low:
        return 0.0
    elif y < 0.43:
        return y * y
    return math.sin(y)

def relax(a, y):
    a[1:] = 0.5 * a[1:] + 0.4 * np.sin(a[:-1] + y)

def halves(y):
    for _ in range(3):
        y = y / 2
        yield y

def root(y):
    guess, count = 2.0, 0
    while abs(guess * guess - y) > 1e-7 and count < 50:
        guess, count = (guess + y / guess) / 2, count + 1
    return guess

class Tank:
    def __init__(self, level):
        self.level, self.fills = level, 0
    def fill(self, y):
        self.level = 0.7 * self.level + 0.2 * y
        if self.level > 0.23:
            self.level, self.fills = 0.5 * self.level, self.fills + 1
        return self.level

def tick():
    global ticks
    ticks += 1
    return ticks % 7 / 9

ticks, history, rng, meter = 0, [], np.random.default_rng(1), Box(0.1)
knots, weights, options, config = [-1.03, -0.22, 0.34, 1.07], [0.3, 0.2], {"rate": 0.4}, Box(0.6)
order, enabled, scale, data, picks, visits = 2, True, 0.8, np.zeros(8), np.zeros(4, int), np.zeros(4)
"""
INPUTS = ("data", "scale", "picks")
PROLOGUE = """\
v = x * 1.0
m = np.outer(x[:3], data[:4])
u, z = np.zeros(4), np.zeros(4, complex)
s, t, k, flag, kept = x[0] * scale, 0.5, 0, False, [x[1]]
trail = [x[2], scale]
row, column, box, state = m[1], m[:, 2], Box(x[3]), {"a": 0.1, "b": x[2]}
tanks, cells, frames, w = [Tank(x[0]), Tank(0.1)], [0.1 * j for j in range(10)], [x[:2] * 1], np.sin(data + x[0])
"""
TERMS = [
    *("s", "t", "0.1 * k", "flag", "np.sum(np.sin(v))", "np.sum(np.sin(m))", "u @ data[:4]", "sum(kept) / len(kept)"),
    *("np.sum(z.real * z.imag)", "0.01 * tally @ x", "box.level", "state['a'] * state['b']", "trail[-2]"),
    *("tanks[0].level * tanks[1].fills", "sum(cells)", "np.mean(np.array(frames))", "w @ data", "np.mean(trail)"),
]

# In a template, $S is a scalar, $V a vector, $M a matrix, $I an index, $C a condition and $K a mask.
# One that starts with ? lets Python see the data, which a Graph cannot. One that starts with ! uses `single` precision.
# Every expression is bounded, so that rounding cannot grow into a difference.
LEAVES = {
    "S": "s; s; t; t; scale; 0.7; x[$I]; v[$I]; u[$I]; data[$I]; m[1, $I]; kept[-1]; kept[k % len(kept)]; box.half"
    "; state['a']; config.level; options['rate']; weights[-1]; z[$I].imag; (k % 5 / 7); (order / 3)"
    "; cells[$I]; cells[k % 10]; frames[-1][1]; w[k % 8]; tanks[1].level; ?meter.level"
    "; ?knots[$I]; (tally[$I] % 3)",
    "V": "x; v; u; row; data[:4]; data[::-2]; v[::-1]; m[2]; x[[1, 1, 3, 0]]; m[$I % 3]; v[picks]; v[tally % 4]; z.real"
    "; ?(data[$I % 4 :][:4] * x); data[k % 4 : k % 4 + 4]; m.ravel()[1::3]; m.T[:, 0]",
    "M": "m; m[::-1]; m.T.reshape(3, 4); m[:, ::-1]; m[[2, 0, 0]]; m[:, picks]",
    "I": "0; -1; 2; (k % 4); (len(kept) % 4); (order % 4); picks[1]; ?(int(3 * abs($S) + 0.37) % 4); ?np.argmax(x)"
    "; ?np.searchsorted(knots[:3], $S); ?(math.floor($S + 0.37) % 4); ?place($S); ?(bisect.bisect(knots, $S) % 4)"
    "; ?max(range(4), key=lambda j: abs(x[j] + s))",
    "C": "?$S > 0.21; ?$S < 0.03; ?x[$I] < 0.03; ?data[$I] > 0.1; flag; k % 2; len(kept) > 2; enabled; k < 3"
    "; ?-0.41 < $S <= 0.33; ?(x[$I] > 0.11 and $C); ?(v[$I] > 0.11 or $C); (not $C); ?np.any($K); ?$K.sum() > 1"
    "; ?$I != $I; ?x[$K].shape[0] == 2",
    "K": "(x > 0.1); (data[:4] < 0.2); (v > 0.17); ((x > -0.5) & (row < 0.19)); (picks > 1); (np.abs(u) > 0.23)",
}
BRANCHES = {
    "S": "np.sin($S + $S); math.tanh($S * $S); np.mean($V); np.tanh($V @ x); np.cos($M.sum()); max($S, 0.13)"
    "; ($S if $C else $S); ?np.sin(np.sum(x[$K] * $S)); ?(v[$K].size / 5); ?(len(x[$K]) / 5); ?lookup($S); ?ramp($S)"
    "; ?root(2 + np.sin($S)); np.max($V + x); np.log1p($S ** 2); math.exp(-abs($S + x[0])); np.std($V + 0.7 * x)"
    "; np.tanh(np.linalg.norm($V + 1.3)); sum(halves($S)); sum(c * np.sin($S) for c in weights); special.expit($S)"
    "; ?sorted([$S, x[1] + 0.1, 0.29])[1]; min($S, x[2] / 3, 0.9); float(np.sin($S)); (np.sin($S) ** order)"
    "; np.interp($S, knots, $V); np.arctan2($S, 2.0); np.tanh(np.prod($V)); np.sin(np.trace($M)); box.mix($S)"
    "; np.sin(special.logsumexp($V)); ?np.sin(np.sum(v[: $I % 4 + 1])); np.polyval(weights, np.sin($S))"
    "; ad.cond($S > 0.27, lambda a: np.sin(a), lambda a: a * 0.5, np.cos($S)); !np.float64(np.sin(single($S)) * 0.5)"
    "; ad.scan(lambda c, r: (np.sin(c + r), c), 0.2, $V)[0]; ?np.sin(np.sum(data[np.nonzero($K)[0]]))"
    "; ad.while_loop(lambda c: c > 0.11, lambda c: 0.6 * c, 1.3 + np.sin($S)); np.tanh(np.abs(z[$I] + 1 + 1j))"
    "; np.tanh(sum(np.sin(a * $S) for a in w)); ?np.tanh(sum([a * a for a in w if a > $S]))"
    "; max(np.sin(a + $S) for a in w)"
    "; np.tanh(w[: k % 8] @ data[: k % 8]); np.tanh(np.sum(w[k % 5 :] * $S)); np.tanh(w[k % 5 : k % 5 + 3] @ x[1:])"
    "; ?tanks[k % 2].fill($S); ?tanks[0].fill($S); ?rng.uniform(); ?np.sin(rng.normal(size=2)[1] + $S); ?tick()"
    "; np.sin(sum(a * b * j for j, (a, b) in enumerate(zip(w, reversed(cells))))); (min(k, 3) / 4); ((-1) ** k / 3)",
    "V": "np.sin($V + $S); np.tanh($V * $V); np.roll($V, 1); $M.mean(axis=0); np.where($K, $V, $S); np.sort($V + x)"
    "; np.array([$S, 1.0, s, $S]); np.concatenate([$V[1:], column[:1]]); np.sin(np.cumsum($V)); ($V * $K)"
    "; np.clip($V, -0.37, 0.59); np.maximum($V, 0.07); np.tanh(column @ $M); special.softmax($V); $V[np.argsort(x)]"
    "; np.array([np.sin(a * b) for a, b in zip($V, data)]); np.full(4, $S, float); np.diff($V / 2, prepend=0.2)"
    "; np.sin(np.convolve($V, [0.2, 0.5, 0.1], 'same')); np.tanh(np.fft.ifft($V + z).real); np.pad($V[:2], 1)"
    "; np.linalg.solve(5 * np.eye(4) + np.sin($V)[:, None], $V); np.tanh(np.einsum('ij,ij->j', $M, m)); $M.max(0)"
    "; $V.reshape(2, 2).T.ravel(); !np.tanh($V.astype(single) * scale).astype(float); (0.3 * (tally // 2 % 3))",
    "M": "np.sin($M + $V); np.tanh(column[:, None] * $V); np.cos($M); np.stack([$V, x, $V]); np.triu($M)"
    "; np.tanh(m @ $M.T @ m); np.where($K, $M, 0.3); np.roll($M, 1, axis=0); np.tile($V, (3, 1))",
}
STATEMENTS = (
    "s = np.sin(s + $S); s = np.sin(s + $S); t = 0.5 * t + 0.5 * $S; t += 0.01 * np.sin($S); v = np.tanh(v + $V)"
    "; kept.append(np.sin($S)); kept.append(np.sin($S)); v[$I] = np.sin($S); u[$I] += 0.1 * np.sin($S); k += 1; k += 1"
    "; u[1:] = $V[:-1]; row *= np.cos($S); column[1] = np.sin($S); m[...] = np.sin($M); m += 0.1 * np.sin($V); t = 0.25"
    "; np.sin($V, out=u); u[[0, 0, 2]] = $V[1:]; flag = not flag; flag = True; s, t = t, s; ?u[$K] = np.sin($S)"
    "; visits[$I] += data[1]; ?v[$K] *= 0.5; ?k += $S > 0.19; ?flag = $S > 0.19; u, v = v, u; v = u; u = u.copy()"
    "; row = m[$I % 3]; m[[0, $I % 3]] = m[[$I % 3, 0]]; v[0], v[$I] = v[$I], v[0]; relax(row, $S); relax(v[::-1], $S)"
    "; z[$I] = np.exp(1j * $S); z *= np.exp(1j * $V); tally[$I] += 1; tally += $K; np.add.at(u, picks, np.sin($V) / 9)"
    "; state['a'] = np.sin(state['b'] + $S); box.mix($S); kept[-1] = np.cos($S); kept = kept[-2:]; m.T[$I] = np.sin($S)"
    "; m.reshape(-1)[3:7] = np.sin($V); ?m.flat[$I] = np.sin($S); u.fill(np.sin($S)); v[:] = v[::-1]; k = 0"
    "; s = kept.pop() if len(kept) > 1 else s; np.fill_diagonal(m, np.sin($S)); ?k = $I + 1; u *= np.cos(u[::-1])"
    "; tally[[0, $I]] = tally[[$I, 0]]; ?tally[$K] = 2; tally[::-1][1:] += 1; ?t = ($S > 0.19) * 0.5"
    "; ?k = int(tally[$I]); box.level = np.sin($S); trail.append(np.sin($S)); trail.append(s)"
    "; ?m = np.sin(np.ones((4, 3)).T * $S + m[0]); ?m = np.asfortranarray(m); ?m = np.cos($M); m.ravel()[2] *= 0.5"
    "; v = v if $C else u; u = np.sin(u) if $C else 0.5 * v; t = np.sin(trail[-1] - 2 * trail[-2])"
    "; cells[k % 10] = np.sin($S); cells[$I] += 0.01; frames.append(np.sin($V[:2])); frames.append(u[:2])"
    "; frames[-1][0] = np.sin($S); w[k % 5 : k % 5 + 2] = np.sin($V[:2]); w[k % 8 :] *= np.cos($S); w = np.sin(w + $S)"
    "; w[: k % 4] += 0.1 * np.sin(w[4 : 4 + k % 4]); tanks = tanks[::-1]; box = Box(np.sin($S)); ?history.append(k)"
    "; state = {'a': state['b'], 'b': np.sin($S)}; ?meter.level = np.sin(meter.level + data[1]); ?print(k, end=' ')"
    "; cells = [np.sin(a + $S) for a in cells]; ?tanks[1].fill($S); ?t = 0.5 * t + 0.3 * rng.random()"
)


class Writer:
    """One program in three is `static`, so that a Graph can express it, and one in six is `narrow`.

    Another in three is `scalar` and branches more: `jit` merges the arms of such code, or makes its tests native.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.static, self.narrow = seed % 3 == 0, self.random.random() < 1 / 6
        self.scalar = seed % 3 == 1
        self.counters, self.items, self.nesting = [], [], 0
        self.branching = self.random.choice([0.1, 0.3, 0.42])
        self._known = {}

    def templates(self, text):
        """A program keeps to a part of each list: a few kinds that meet often reach further than many that never do."""
        if text not in self._known:
            barred = "?" * self.static + "!" * (not self.narrow)
            allowed = [x.lstrip("?!") for x in text.split("; ") if x[0] not in barred]
            if self.scalar:
                allowed = [x for x in allowed if not re.search(r"\$[VMK]|ad\.|kept|\bm\b|\bz\b", x)] or allowed
            fewest = allowed if text in LEAVES.values() else self.random.sample(allowed, min(len(allowed), 6))
            self._known[text] = self.random.choice([allowed, fewest])
        return self._known[text]

    def fill(self, template):
        first, *pieces = template.split("$")
        return first + "".join(self.part(piece[0]) + piece[1:] for piece in pieces)

    def part(self, kind):
        own = {"I": [f"({i} % 4)" for i in self.counters], "S": self.items, "C": [f"{i} > 1" for i in self.counters]}
        if own.get(kind) and self.random.random() < {"I": 0.6, "S": 0.2, "C": 0.1}[kind]:
            return self.random.choice(own[kind])
        is_branch = kind in BRANCHES and self.nesting < 3 and self.random.random() < self.branching
        choices = self.templates((BRANCHES if is_branch else LEAVES)[kind])
        self.nesting += 1
        text = self.fill(self.random.choice([x for x in choices if self.nesting < 4 or "$" not in x]))
        self.nesting -= 1
        return text

    def result(self):
        return "return " + " + ".join(term for term in TERMS if self.random.random() < 0.8 or term == "s")

    def block(self, depth):
        return indent("\n".join(self.statement(depth) for _ in range(self.random.randint(1, 3))))

    def statement(self, depth):
        kind = self.random.random() * (1, 1.3, 3)[depth] if depth < 3 else 1
        if kind < 0.2 or self.scalar and 1 < kind < 1.3:
            heads = self.random.choice([["if $C"], ["if $C", "else"], ["if $C", "elif $C", "else"]])
            return "\n".join(f"{self.fill(head)}:\n{self.block(depth + 1)}" for head in heads)
        if kind < 0.42:
            return self.for_loop(depth)
        if kind < 0.5 and not self.static:
            return self.while_loop(depth)
        if 0.55 < kind < 0.58:
            arms = [f"{self.block(3)}\n    kept.append({self.random.choice(['0.0', 'np.sin($S)'])})" for _ in range(2)]
            return self.fill(f"if $C:\n{arms[0]}\nelse:\n{arms[1]}")
        if 0.5 < kind < 0.51:
            return f"if {self.part('C')}:\n    {self.result()}"
        if 0.525 < kind < 0.55 and not self.static:
            leave = self.random.choice(["break", "t = 0.3 * knot * $S\n        break", self.result()])
            return self.fill(f"for k, knot in enumerate(knots):\n    if $S < knot:\n        {leave}")
        if 0.51 < kind < 0.525:
            return f"try:\n    t = kept[k + 1]\n{self.block(depth + 1)}\nexcept IndexError:\n{self.block(depth + 1)}"
        return self.fill(self.random.choice(self.templates(STATEMENTS)))

    def body(self, depth):
        text = self.block(depth + 1)
        if self.random.random() < 0.3:
            leave = self.random.choice(["break", "break", "continue", self.result()])
            text += indent(f"\nif {self.part('C')}:\n    {leave}\n") + self.block(3)
            self.counters, self.items = [], []  # An empty loop leaves its own unbound.
            text += f"\nelse:\n{self.block(3)}" * (self.random.random() < 0.2)
        return text

    def for_loop(self, depth):
        counter, item, length = f"i{depth}", f"item{depth}", self.random.choice([2, 5, 13][: 3 - depth // 2])
        head = self.random.choice(
            [f"{counter} in range({length})"] * 4
            + [f"{counter} in range({length}, 0, -1)", f"{counter} in range(order + {length})"]
            + [f"{counter}, {item} in enumerate({source})" for source in ("data", "v", "np.sin(m).ravel()", "cells")]
            + [f"{counter} in range({outer}{rest})" for outer in self.counters for rest in ("", " + 1, 7")]
            + [f"{counter}, {item} in zip(range(2, 9), w)", f"{counter} in range(k % 7)"]
        )
        before = self.counters, self.items
        self.counters, self.items = [*self.counters, counter], self.items + [item] * (item in head)
        text = f"for {head}:\n{self.body(depth)}"
        self.counters, self.items = before
        return text

    def while_loop(self, depth):
        start, test, step = self.random.choice(
            [
                ("g = 1.1 + np.sin(3 * x[2])", "g > 0.05", "g = g * 0.6"),
                ("g = 1.1 + np.sin($S)", "True", "g *= 0.55\nif g < 0.05:\n    break"),
                ("g, n = 1.1 + np.sin(3 * x[1]), 0", "g > 0.02 and n < 7", "g, n = g * 0.6, n + 1"),
                ("g = 0.0", "g < 2.03 + np.sin(x[0])", "g += 0.25"),
                ("g, n = 0.0, 0", "g < 2.03", "g += 0.4 + 0.2 * np.sin(s)\nn += 1\nt = np.sin(t + n)"),
            ]
        )
        head = re.sub(r"\b[gn]\b", rf"\g<0>{depth}", self.fill(f"{start}\nwhile {test}:\n{indent(step)}\n"))
        self.items = [*self.items, f"g{depth}"]
        text = head + self.body(depth)
        self.items = self.items[:-1]
        return text

    def source(self):
        body = "\n".join(self.statement(0) for _ in range(self.random.randint(1, 4)))
        tally = self.fill(self.random.choice(self.templates("tally = picks * 0\n; ?tally = np.zeros(4, int)\n")))
        return f"def f(x):\n{indent(PROLOGUE + tally + body)}\n    {self.result()}\n"


def indent(text):
    return textwrap.indent(text, "    ")


def instance(source, single=np.float32):
    namespace = {"__name__": "generated", "single": single}
    exec(compile(MODULE + source, "generated.py", "exec"), namespace)
    return namespace


def situations(seed, static):
    """The argument of each call, and what the function finds around it then."""
    rng = np.random.default_rng(seed)
    x, data, scale, picks = rng.normal(size=4), rng.normal(size=8), 0.8, rng.integers(4, size=4)
    settings = ["order = 5 - order", "enabled = not enabled", "weights.append(0.1)", "weights[0] *= 0.9"]
    settings += ["options['rate'] += 0.1", "config.level *= 0.9", "config = Box(0.55)", "data = data.copy()"]
    for call, step in enumerate([0, 1e-3, 1, 1e-3, 0.3, 0.05, 1, 0.05, 0.05, 0.3, 1, 0.3]):
        x, data = (np.sqrt(1 - step**2) * a + step * rng.normal(size=a.shape) for a in (x, data))
        scale, picks = scale + step / 17, rng.integers(4, size=4) if step == 1 else picks
        change = rng.choice(settings) if call in (7, 9) and not static else ""
        yield x, {"data": data, "scale": scale, "picks": picks}, change


def enter(space, inputs, change):
    space["data"][:], space["picks"][:], space["scale"] = inputs["data"], inputs["picks"], inputs["scale"]
    exec(change, space)


def session_of(source):
    """A function from a call's inputs to its value and gradient, by way of a Graph."""
    graph, space = ad.Graph(), instance(source)
    nodes = {name: graph.placeholder(np.result_type(space[name]), np.shape(space[name])) for name in INPUTS}
    x = graph.placeholder(float, (4,))
    space.update(nodes, visits=graph.constant(np.zeros(4)) * 1)
    value = graph.call(space["f"], x) + 0 * x[0]  # The function may give a plain number.
    run = ad.Session(graph).callable([value, ad.symbolic_gradients(value, x)], [x, *nodes.values()])
    return lambda x, inputs: run(x, *[inputs[name] for name in INPUTS])


def printing(space, f, x):
    with contextlib.redirect_stdout(space.setdefault("output", io.StringIO())):
        return f(x)


def effects(space):
    return space["ticks"], space["history"], space["output"].getvalue(), space["rng"].bit_generator.state


def numbers_left(space):
    return [*space["visits"], space["meter"].level]


def afresh(space, x):
    """The function, from the same state on every call."""
    space.update(ticks=0, rng=np.random.default_rng(1), meter=space["Box"](0.1))
    return printing(space, space["f"], x)


def check_slope(f, x, seed):
    """Whether differences confirm the gradient. They say nothing where two steps disagree, as across a jump."""
    direction, gradient = np.random.default_rng(seed).normal(size=4), ad.grad(f)(x)
    wide, close = ((f(x + step * direction) - f(x - step * direction)) / (2 * step) for step in (1e-5, 1e-6))
    size = 1 + np.abs(gradient).max() + abs(f(x.copy()))
    if abs(wide - close) > 1e-7 * size:
        return False
    np.testing.assert_allclose(gradient @ direction, close, rtol=0, atol=1e-6 * size, err_msg="differences")
    return True


THRESHOLDS = (
    *("trace.recorder.LARGE", "trace.driver._SHORT", "trace.lists._FEW_NUMBERS", "trace.sequences._LONG"),
    *("trace.loops._FOLDED", "graph.control.undo.SMALLEST_RESTORED", "graph.rolling.roller.FEWEST_NODES"),
    *("tensor.tensor._MANY_ENTRIES", "tape.borrowed.SMALL", "tape.large.LARGE"),
)


def check_program(seed):
    """Raise if two ways of running the program disagree. Returns counts of what was compared."""
    with contextlib.ExitStack() as patches:
        for module, _, name in (path.rpartition(".") for path in THRESHOLDS if seed % 2):
            patches.enter_context(mock.patch.object(importlib.import_module(f"autodiff.{module}"), name, 1))
        return compare_ways(seed)


def compare_ways(seed):
    writer = Writer(seed)
    source, counts = writer.source(), Counter(programs=1)
    spaces = plain, eager, value_only, both = [instance(source) for _ in range(4)]
    double = instance(source, np.float64)
    tape, fast_value = ad.value_and_grad(eager["f"]), ad.jit(value_only["f"])
    fast_both, session = ad.jit(ad.value_and_grad(both["f"])), writer.static and session_of(source)
    for call, (x, inputs, change) in enumerate(situations(seed, writer.static)):
        for space in (*spaces, double):
            enter(space, inputs, change)
        value, taped = printing(plain, plain["f"], x.copy()), printing(eager, tape, x)
        expected = np.hstack([value, taped[1]])
        results = {"tape": taped, "jit": (printing(value_only, fast_value, x), taped[1])}
        results["jit of the gradient"] = printing(both, fast_both, x)
        if session:
            results["Session"] = session(x, inputs)
        tolerance = (1e-4 if "single" in source else 1e-9) * (1 + np.abs(expected).max())
        for way, result in results.items():
            np.testing.assert_allclose(np.hstack(result), expected, 0, tolerance, False, f"{way}, call {call}")
        for space in spaces:
            np.testing.assert_allclose(numbers_left(space), numbers_left(plain), 0, 1e-9, err_msg=f"call {call}")
            assert effects(space) == effects(plain), f"call {call}"
        if call % 4 == 0:
            counts["confirmed by differences"] += check_slope(partial(afresh, double), x, seed)
        if call == 0:
            with contextlib.redirect_stdout(io.StringIO()):
                reason = fast_value.explain(x).reason or fast_both.explain(x).reason
            counts["compiled" if reason is None else f"on the tape: {reason}"] += 1
    return counts + Counter({"through Session": int(bool(session))})


@pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
@pytest.mark.parametrize("seed", [*range(10), *range(11, 19)])  # The program of seed 10 takes a minute to trace.
def test_every_way_of_running_a_program_agrees(seed):
    print(Writer(seed).source())
    counts = check_program(seed)
    assert counts["compiled"] and counts["confirmed by differences"], counts


def soak(minutes):
    """Try fresh seeds until the time is up, and return how many failed."""
    seed, start, counts = random.randrange(10**6) * 10**6, time.monotonic(), Counter()
    while (elapsed := (time.monotonic() - start) / 60) < minutes:
        seed += 1
        print(f"{elapsed:.1f} minutes, seed {seed}", end="\r", file=sys.stderr)  # A crash leaves its seed on show.
        try:
            counts += check_program(seed)
        except Exception as error:
            counts.update(programs=1, faults=1)
            print(f"Seed {seed}:", *traceback.format_exception_only(error), flush=True)
    print(f"{elapsed:.1f} minutes:", *[f"{count} {what}" for what, count in counts.most_common()], sep="\n  ")
    return counts["faults"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=1, help="how long to try fresh seeds")
    parser.add_argument("--seed", type=int, help="print and check this one program instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore", NotCompiledWarning)
    with tempfile.TemporaryDirectory() as os.environ["AUTODIFF_CACHE_DIR"]:
        if options.seed is None:
            sys.exit(soak(options.minutes) > 0)
        print(Writer(options.seed).source())
        print(dict(check_program(options.seed)))
