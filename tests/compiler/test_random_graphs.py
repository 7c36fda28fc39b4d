"""Seeded random programs, with their gradients, compiled and held against NumPy."""

import dataclasses
import math

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler.back import module
from autodiff.compiler.middle import costs, spaces, tiling
from autodiff.compiler.native import assembler, host
from autodiff.graph.strips import mining
from autodiff.runtime import loader, strided

# On both sides of each threshold: unrolling, the vector width, tiling and threads.
EXTENTS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 70, 130, 600, 2100]
LARGEST = 60_000


class Program:
    """Each method makes one value from those at hand. Two programs with one seed make the same choices."""

    def __init__(self, seed, values, depth=0):
        self.rng, self.values, self.depth = np.random.default_rng(seed), list(values), depth

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def value(self):
        return self.pick(self.values[-3:] if self.rng.random() < 0.7 else self.values)

    def like(self, shape):
        """A value that broadcasts to `shape`."""
        fits = [
            x
            for x in self.values
            if x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))
        ]
        return self.pick(fits) if fits else np.mean(self.value())

    def key(self, shape):
        def entry(n):
            start = int(self.rng.integers(n))
            slices = [slice(start, None), slice(start + 1), slice(None, None, self.pick([-1, 2, -3, 5]))]
            inner = slice(1, -1) if n > 2 else slice(None)
            return self.pick([slice(None), slice(None), inner, *slices, start, start - n])

        key = [entry(n) for n in shape]
        if self.rng.random() < 0.35:
            count = self.pick([3, 11, 40])
            for axis in set(self.rng.integers(len(shape), size=2)):
                key[axis] = self.rng.integers(-shape[axis], shape[axis], count)
        return tuple(key)

    def run(self, length):
        steps = [
            self.unary,
            self.binary,
            self.binary,
            self.choose,
            self.reduce,
            self.outer,
            self.transpose,
            self.reshape,
        ]
        steps += [self.index, self.write, self.roll, self.join, self.product, self.normalise, self.running]
        steps += [self.scan, self.branch] * (self.depth < 2)
        for _ in range(length):
            x = self.value()
            y = (self.pick(steps) if x.ndim else self.binary)(x)
            if y.size <= LARGEST and y.ndim <= 4:
                self.values.append(y)
        return self.values

    def unary(self, x):
        return self.pick([np.tanh, np.sin, np.negative, lambda v: np.exp(-v * v), lambda v: 1 / (1 + v**2)])(x)

    def binary(self, x):
        return self.pick([np.add, np.subtract, lambda a, b: a * np.tanh(b)])(self.like(x.shape), x)

    def choose(self, x):
        return np.where(self.rng.random(x.shape[-1:]) < 0.5, x, self.like(x.shape))

    def reduce(self, x):
        axes = tuple(set(self.rng.integers(x.ndim, size=self.pick([1, 1, 2, 3])).tolist()))
        return np.mean(x, axis=axes, keepdims=self.pick([False, True]))

    def normalise(self, x):
        axis = int(self.rng.integers(x.ndim))
        weights = np.exp(np.tanh(x) - ad.stop_gradient(np.max(np.tanh(x), axis=axis, keepdims=True)))
        return weights / np.sum(weights, axis=axis, keepdims=True)

    def outer(self, x):
        y = self.value()
        return x[..., None] - y.reshape(-1)[: max(1, min(40, LARGEST // x.size))]

    def transpose(self, x):
        return x.transpose(self.rng.permutation(x.ndim).tolist())

    def reshape(self, x):
        return x.reshape(self.pick([(-1,), (x.shape[0], -1), x.shape[::-1], (math.gcd(x.size, 6), -1, 1)]))

    def index(self, x):
        return x[self.key(x.shape)]

    def write(self, x):
        y, key = x.copy(), self.key(x.shape)
        y[key] = self.pick([self.like(y[key].shape), np.sin(y[key]), y[key] + self.like(y[key].shape)])
        return y

    def roll(self, x):
        return np.roll(x, self.pick([1, -1, 3]), int(self.rng.integers(x.ndim)))

    def join(self, x):
        pieces = [x, np.broadcast_to(self.like(x.shape), x.shape), -x, x * 0.5, x][: self.pick([2, 3, 5])]
        return self.pick([np.concatenate, np.stack])(pieces, int(self.rng.integers(x.ndim)))

    def product(self, x):
        if x.ndim > 1 and x.size * x.shape[-1] <= 40 * LARGEST and self.pick([False, True]):
            return np.tanh(x.mT @ x / x.shape[-2])
        return x @ self.rng.normal(size=(x.shape[-1], self.pick([1, 3, 10, 30]))).astype(x.dtype) / x.shape[-1]

    def running(self, x):
        axis = int(self.rng.integers(x.ndim))
        return np.cumsum(x, axis) / x.shape[axis]

    def inner(self, seed, values, shape):
        program = Program(seed, [*self.values[-2:], *values], self.depth + 1)
        program.run(3)
        return program.like(shape)

    def scan(self, x):
        seed, length, other = self.rng.integers(2**30), self.pick([1, 3, 6]), self.value()
        positions = self.rng.integers(x.shape[0], size=length)

        def step(carry, position):
            a, b, c = carry
            new = b.copy()
            new[position] = np.tanh(new[position] + self.inner(seed, [a[position], c], x.shape[1:]))
            return (new, np.sin(a + self.inner(seed + 1, [new, a], x.shape)), c * 0.5), np.mean(b[position])

        (a, b, _), ys = ad.scan(step, (x, np.cos(x), other), positions, reverse=self.pick([False, True]))
        return a + b * np.mean(ys)

    def branch(self, x):
        seed = self.rng.integers(2**30)

        def change(v):
            v = v.copy()
            v[0] += self.inner(seed, [v], x.shape[1:])
            return v

        return ad.cond(np.mean(self.value()) > self.pick([-9, 9]), change, lambda v: v, x)


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice(EXTENTS, rng.integers(1, 4)).tolist())
    while math.prod(shape) > LARGEST // 2:
        shape = shape[1:]
    dtype = np.float32 if seed % 4 == 3 else np.float64
    args = [rng.normal(size=each).astype(dtype) for each in (shape, shape[1:] or shape, shape[:1])]

    def loss(*values):
        results = Program(seed, values[::-1]).run(7)[-2:]
        return sum(np.sum(np.sin(x)) / math.sqrt(x.size) for x in results), results

    def both(*values):
        value, results = loss(*values)
        return [value, *results, *ad.symbolic_gradients(value, list(values))]

    return both, args


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_and_its_gradient_match_numpy(seed, agrees):
    f, args = random_case(seed)
    agrees(f, *args)


@pytest.mark.parametrize("seed", range(30, 40))
def test_a_main_function_that_is_not_optimised_gives_the_same(seed, agrees, monkeypatch):
    monkeypatch.setattr(module, *[("LONGEST_OPTIMISED", 0), ("IDLE_SHARE", math.inf)][seed % 2])
    f, args = random_case(seed)
    agrees(f, *args)


@pytest.mark.parametrize("seed", range(63, 69))
def test_joined_loops_give_the_same(seed, agrees, monkeypatch):
    monkeypatch.setattr(spaces, "MANY_AXES", 0)
    f, args = random_case(seed)
    agrees(f, *args)


def choose_blindly(monkeypatch, seed):
    """Tile and thread even tiny nests, and pick schedules at random."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(tiling, "LIGHTEST_TILED", 10)
    monkeypatch.setattr(tiling, "LIGHTEST_TASK", 10)
    monkeypatch.setattr(costs, "MOST_COPIES", 3)
    monkeypatch.setattr(costs.Model, "cycles", lambda model, schedule: rng.random())


@pytest.mark.parametrize("seed", [*range(40, 55), 1047, 1194])  # these two tile an axis as long as a shared sum
def test_every_schedule_gives_the_same(seed, agrees, monkeypatch):
    choose_blindly(monkeypatch, seed)
    f, args = random_case(seed)
    agrees(f, *args)


@pytest.mark.skipif(not host.host().has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
def test_the_code_for_older_processors(cpu, features, agrees, monkeypatch):
    older = dataclasses.replace(host.host(), cpu=cpu, features=features)
    for user in (assembler, costs, loader):
        monkeypatch.setattr(user, "host", lambda: older)
    for seed in range(55, 59):
        f, args = random_case(seed)
        agrees(f, *args)
    agrees(np.fft.rfft2, np.random.default_rng(0).normal(size=(15, 22)))


@pytest.mark.parametrize("seed", range(59, 63))
def test_inputs_in_fortran_order_give_the_same(seed, agrees, monkeypatch):
    monkeypatch.setattr(strided, "SMALLEST_IN_PLACE", 0)
    f, args = random_case(seed)
    agrees(f, *map(np.asfortranarray, args))


@pytest.mark.parametrize("seed", range(100, 112))
def test_strips_give_the_same(seed, eager_to_cut, agrees, monkeypatch):
    monkeypatch.setattr(mining, "MOST_STACKED_SUMS", seed % 2 << 20)
    f, args = random_case(seed)
    agrees(f, *args)
