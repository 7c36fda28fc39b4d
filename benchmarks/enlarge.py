"""Large calls of a table entry, grown from the small ones that its `sample` makes."""

import re
import time
from dataclasses import dataclass
from types import FunctionType

import numpy as np

from gradients.sampling import Draw
from gradients.traced import map_nested

VERSIONS = 12  # Draws of a sample, from which the range of each argument is read.
FIRST = 24  # The length at which growing starts.


class Redraw(Draw):
    """The same choices as `Draw(seed)`, with other values in the differentiated arrays."""

    def __init__(self, seed, version):
        super().__init__(seed, np.float64)
        self.values = np.random.default_rng([seed, version])

    def array(self, shape=None, low=-2.0, high=2.0, complex=False):
        return np.asarray(self.values.uniform(low, high, super().array(shape).shape))


def leaves_of(tree):
    found = []
    map_nested(found.append, tree)
    return found


def is_float(x):
    return isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "fc"


def small_calls(entry, seed):
    """Each call that the sample makes, as one `(args, kwargs)` for each version of the drawn values."""
    versions = []
    for version in range(VERSIONS):
        calls = []

        def record(*args, calls=calls, **kwargs):
            calls.append(map_nested(lambda x: x.copy() if type(x) is np.ndarray else x, (args, kwargs)))
            return entry.function(*args, **kwargs)

        entry.sample(record, Redraw(seed, version))
        versions.append(calls)
    return list(zip(*versions))


def like(pool, shape, rng):
    """An array of `shape` that is like those stacked in `pool`: in their range, and sorted or definite if they are."""
    if shape == pool.shape[1:]:
        return pool[0]
    if np.array_equal(pool, np.round(pool.astype(float))):
        return rng.choice(pool.ravel(), shape)
    finite = pool[np.isfinite(pool)]
    x = rng.uniform(finite.min(), finite.max(), shape)
    if pool.ndim == 2 and pool.shape[1] > 2 and (np.diff(pool) > 0).all():
        return np.linspace(finite.min(), finite.max(), x.size) + rng.uniform(0, 0.1 / x.size, shape)
    if pool.ndim > 2 and pool.shape[-1] == pool.shape[-2] and shape[-2:] == (shape[-1],) * 2:
        diagonal = np.diagonal(pool, 0, -2, -1)
        if (diagonal > 0).all() and (np.abs(pool).sum(-1) < 3 * diagonal).mean() > 0.6:
            noise = rng.uniform(-0.1, 0.1, shape) / shape[-1] ** 0.5
            return noise + noise.mT + np.diag(np.linspace(0.7, 1.4, shape[-1]))
    if pool.ndim == 3 and len(shape) == 2 and shape[0] == pool.shape[1]:  # Rows may play different parts, as in a band.
        x = rng.uniform(np.nanmin(pool, (0, 2))[:, None], np.nanmax(pool, (0, 2))[:, None], shape)
    return np.where(rng.random(shape) < 0.1, np.nan, x) if np.isnan(pool).any() else x


def _stretched(shape, n):
    return tuple(n if size > 1 else 1 for size in shape)


# Ways to grow: from an array's shape, whether it is the call's chief operand, and a length, to its new shape.
GENERAL = {
    "every axis": lambda shape, chief, n: _stretched(shape, n),
    "chief": lambda shape, chief, n: _stretched(shape, n) if chief else shape,
    "first axis": lambda shape, chief, n: (n, *shape[1:]) if shape else (),
    "last axis": lambda shape, chief, n: (*shape[:-1], n) if shape else (),
    "chief's first axis": lambda shape, chief, n: (n, *shape[1:]) if chief else shape,
    "chief's last axis": lambda shape, chief, n: (*shape[:-1], n) if chief else shape,
    "flat": lambda shape, chief, n: (n,),
}
GROWTHS = GENERAL | {
    "matrices": lambda shape, chief, n: (*shape[:-2], *_stretched(shape[-2:], n)),
    "in step": lambda shape, chief, n: (n + shape[0],),
    "bands": lambda shape, chief, n: tuple(n if size == 5 else size for size in shape),
    "images": lambda shape, chief, n: (shape[0], *[n] * (len(shape) - 2), shape[-1]) if chief else shape,
}
# The way to try first, where the first that works would not be a typical use.
PREFERRED = {
    "softmax|logsumexp": "every axis",
    "scipy.special": "flat",
    "banded": "bands",
    "tridiagonal|leslie": "in step",
    "sosfilt": "chief",
    "[cp]dist|distance_matrix": "first axis",
    "conv2d|_pool|_to_space|_to_depth|ops.resize": "images",
    "scipy.signal|scipy.ndimage|convolve|correlate|poly(mul|div|val)": "chief",
    "linalg|matmul|dot$": "matrices",
}


def growths_for(entry):
    elementwise = type(entry.function) is np.ufunc and not entry.function.signature
    first = [growth for pattern, growth in PREFERRED.items() if re.search(pattern, entry.name)]
    return [*["flat"] * elementwise, *first, *GENERAL]


@dataclass
class Call:
    """`call(*call.point)` gives the float results of one call. A function that writes gives its first argument."""

    function: object
    arguments: tuple
    places: list

    def __post_init__(self):
        self.leaves = leaves_of(self.arguments)
        self.point = [self.leaves[at] for at in self.places]

    def __call__(self, *point):
        given = dict(zip(self.places, point))
        supply = iter([given.get(at, x) for at, x in enumerate(self.leaves)])
        args, kwargs = map_nested(lambda _: next(supply), self.arguments)
        results = self.function(*args, **kwargs)
        results = leaves_of(args[0] if results is None else results)
        return [x for x in results if isinstance(x, float) or (hasattr(x, "dtype") and x.dtype.kind in "fc")]

    def __str__(self):
        def brief(x):
            if isinstance(x, np.ndarray):
                return "x".join(map(str, x.shape)).join("<>")
            return x if isinstance(x, (int, str, type(None))) else type(x).__name__

        args, kwargs = map_nested(brief, self.arguments)
        return ", ".join([*map(str, args), *[f"{name}={x}" for name, x in kwargs.items()]]).replace("'", "")


def grown(entry, versions, growth, n):
    rng = np.random.default_rng(0)
    pools = {
        at: np.stack(column)
        for at, column in enumerate(zip(*map(leaves_of, versions)))
        if type(column[0]) is np.ndarray or is_float(column[0])
    }
    places = [at for at, pool in pools.items() if is_float(pool) and not np.array_equal(pool[0], pool[1], True)]
    # A filter's signal and a polynomial's argument come after the coefficients.
    signal_last = re.search("lfilter$|filtfilt|sosfilt|upfirdn|polyval", entry.name)
    chief = places[min(2, len(places) - 1)] if signal_last else max(places, key=lambda at: pools[at].size)
    leaves = leaves_of(versions[0])
    for at, pool in pools.items():
        if at in places or pool.ndim > 1:
            leaves[at] = like(pool, GROWTHS[growth](pool.shape[1:], at == chief, n), rng)
    supply = iter(leaves)
    return Call(entry.function, map_nested(lambda _: next(supply), versions[0]), places)


def _grow(entry, versions, growth, elements, seconds):
    """The call at `elements`, or where it takes `seconds`, and the same at a tenth of that many elements."""
    n, sizes = FIRST, {}
    while True:
        call = grown(entry, versions, growth, n)
        start = time.process_time()
        results = call(*map(np.copy, call.point))
        spent = time.process_time() - start
        sizes[n] = max(map(np.size, (*call.point, *results)))
        if len(sizes) == 1:
            n *= 2
            continue
        power = max(round(np.log(sizes[n] / sizes[FIRST]) / np.log(n / FIRST)), 1)
        if sizes[n] <= sizes[FIRST] or not call.point or not results:
            raise ValueError("it does not grow")
        if sizes[n] > 0.8 * elements or (spent > seconds and sizes[n] > elements / 2000):
            return call, grown(entry, versions, growth, round(n / 10 ** (1 / power)))
        # Multiples of 8 keep transforms quick and splits even.
        step = min(elements / sizes[n], max(2, min(30, (seconds / (spent + 1e-6)) ** 0.5))) ** (1 / power)
        n = -(-int(n * step + 1) // 8) * 8
        n = n if n < 1000 else int(float(f"{n:.2g}"))


def large_calls(entry, seed, elements, seconds):
    """A pair of a large and a ten times smaller call, for each of the sample's calls that can be grown."""
    for versions in small_calls(entry, seed):
        if isinstance(versions[0][0][0], FunctionType | np.ufunc):  # A solver's work lies in its callback.
            continue
        for growth in growths_for(entry):
            try:
                pair = _grow(entry, versions, growth, elements, seconds)
            except Exception:  # The function refuses these shapes.
                continue
            yield pair
            break
