"""Reserve of an annuity under Gompertz-Makeham mortality, by memoised recursion."""

import functools
import itertools
import math
import operator
import statistics


def objective(p):
    a, b, growth, interest = p

    @functools.lru_cache(maxsize=128)
    def survives(age):
        return math.exp(-(a / 100 + b / 1000 * math.pow(1 + growth, age - 30)))

    @functools.cache
    def annuity(age):
        return 0.0 if age >= 85 else 1 + survives(age) * annuity(age + 1) / (1 + interest)

    alive = list(itertools.accumulate(map(survives, range(60, 70)), operator.mul))
    ranked = sorted((annuity(age) for age in (70, 60, 65)), key=lambda value: -math.log(value))
    return ranked[0] + statistics.fmean(alive) + math.prod(alive[:3])


def start(seed):
    return [0.1 + 0.01 * seed, 0.8, 0.09, 0.03]
