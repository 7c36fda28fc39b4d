"""Seeded random programs: `jit` must agree with the plain function and with the tape, call after call.

Between calls the argument, a captured array and a captured float all change, so branches flip and trip counts differ.
"""

import random
import textwrap

import numpy as np
import pytest

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")

PROLOGUE = """\
v = x * 1.0
m = np.outer(x[:3], data[:4])
u = np.zeros(4)
s, t, k, flag, kept = x[0] * scale, 0.5, 0, False, [x[1]]
row, column = m[1], m[:, 2]
"""
EPILOGUE = "return s + t + 0.1 * k + flag + np.sum(np.sin(v)) + np.sum(m * m) + u @ data[:4] + sum(kept) / len(kept)"


class Writer:
    """Every expression is bounded and smooth, so that rounding cannot grow into a difference."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.counters = []

    def fill(self, *templates):
        template = self.random.choice(templates)
        parts = {"S": self.scalar, "V": self.vector, "M": self.matrix, "I": self.index, "C": self.condition}
        pieces = template.split("$")
        return pieces[0] + "".join(parts[piece[0]]() + piece[1:] for piece in pieces[1:])

    def nested(self, leaves, branches):
        return self.fill(*(branches if self.random.random() < 0.42 else leaves))

    def index(self):
        return self.random.choice(["0", "-1", "2", "k % 4", "len(kept) % 4", *[f"{i} % 4" for i in self.counters] * 3])

    def scalar(self):
        return self.nested(
            ["s", "t", "scale", "0.7", "x[$I]", "v[$I]", "u[$I]", "data[$I]", "m[1, $I]", "kept[-1]"],
            ["np.sin($S + $S)", "math.tanh($S * $S)", "np.mean($V)", "np.tanh($V @ x)", "np.cos($M.sum())"]
            + ["max($S, 0.13)", "($S if $C else $S)", "np.sin(np.sum(x[x > 0.1] * $S))"],
        )

    def vector(self):
        return self.nested(
            ["x", "v", "u", "row", "data[:4]", "data[::-2]", "v[::-1]", "m[2]", "x[[1, 1, 3, 0]]"],
            ["np.sin($V + $S)", "np.tanh($V * $V)", "np.roll($V, 1)", "$M.mean(axis=0)", "np.where(x > 0, $V, $S)"]
            + ["np.array([$S, 1.0, s, $S])", "np.concatenate([$V[1:], column[:1]])", "np.sin(np.cumsum($V))"],
        )

    def matrix(self):
        return self.nested(
            ["m", "m[::-1]", "m.T.reshape(3, 4)"], ["np.sin($M + $V)", "np.tanh(column[:, None] * $V)", "np.cos($M)"]
        )

    def condition(self):
        return self.fill("$S > 0.21", "x[$I] < 0.03", "data[$I] > 0.1", "flag", "k % 2", "len(kept) > 2")

    def block(self, depth):
        return "\n".join(self.statement(depth) for _ in range(self.random.randint(1, 3)))

    def statement(self, depth):
        kind = self.random.random() if depth < 2 else 1
        if kind < 0.2:
            text = f"if {self.condition()}:\n{indent(self.block(depth + 1))}"
            return text + f"\nelse:\n{indent(self.block(depth + 1))}" * (self.random.random() < 0.5)
        if kind < 0.4:
            self.counters.append(counter := f"i{depth}")
            body = self.block(depth + 1)
            if self.random.random() < 0.25:
                body += f"\nif {self.condition()}:\n    {self.random.choice(['break', 'continue'])}\nt = np.sin(t + s)"
            self.counters.pop()
            return f"for {counter} in range({self.random.choice([2, 5, 13])}):\n{indent(body)}"
        if kind < 0.45:
            gap = f"gap{depth}"
            body = f"{gap} = {gap} * 0.6\n{self.block(depth + 1)}"
            return f"{gap} = 1.1 + np.sin(3 * x[2])\nwhile {gap} > 0.05:\n{indent(body)}"
        return self.fill(
            *("s = np.sin(s + $S)", "t = 0.5 * t + 0.5 * $S", "v = np.tanh(v + $V)", "kept.append(np.sin($S))"),
            *("v[$I] = $S", "u[$I] += 0.1 * np.sin($S)", "u[1:] = $V[:-1]", "row *= np.cos($S)", "column[1] = $S"),
            *("m[...] = np.sin($M)", "m += 0.1 * np.sin($V)", "np.sin($V, out=u)", "u[[0, 0, 2]] = $V[1:]"),
            *("k += 1", "k += 1", "flag = not flag", "s, t = t, s", "u[x > 0] = $S", "visits[$I] += data[1]"),
        )

    def source(self):
        body = "\n".join(self.statement(0) for _ in range(4))
        return f"import math\nimport numpy as np\ndef f(x):\n{indent(PROLOGUE + body)}\n    {EPILOGUE}\n"


def indent(text):
    return textwrap.indent(text, "    ")


def instance(source):
    namespace = {"__name__": "generated", "data": np.zeros(8), "visits": np.zeros(4)}
    exec(compile(source, "generated.py", "exec"), namespace)
    return namespace


def check_program(seed):
    source = Writer(seed).source()
    spaces = plain, eager, value_only, both = [instance(source) for _ in range(4)]
    tape, fast_value = ad.value_and_grad(eager["f"]), ad.jit(value_only["f"])
    fast_both = ad.jit(ad.value_and_grad(both["f"]))
    rng = np.random.default_rng(seed)
    x, data, scale = rng.normal(size=4), rng.normal(size=8), 0.8
    for step in (0, 1e-3, 1e-3, 1, 1e-3, 0.2):
        x, data, scale = x + step * rng.normal(size=4), data + step * rng.normal(size=8), scale + step / 7
        for space in spaces:
            space["data"][:], space["scale"] = data, scale
        value, gradient = plain["f"](x.copy()), tape(x)[1]
        np.testing.assert_allclose(fast_value(x), value, rtol=1e-9, atol=1e-9, err_msg=source)
        np.testing.assert_allclose(np.hstack(fast_both(x)), [value, *gradient], rtol=1e-8, atol=1e-8, err_msg=source)
        for space in spaces:
            np.testing.assert_allclose(space["visits"], plain["visits"], rtol=1e-12, err_msg=source)
        if step == 0:
            assert fast_value.explain(x).compiled, source
            assert fast_both.explain(x).compiled, source


@pytest.mark.parametrize("seed", range(24))
def test_jit_agrees_with_the_plain_function_and_the_tape(seed):
    check_program(seed)
