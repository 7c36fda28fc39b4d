"""Value-function iteration for a growth model, with keyword-only parameters and a decorator."""

import functools

import numpy as np

capital = np.linspace(0.1, 0.6, 9)


def checked(function):
    @functools.wraps(function)
    def wrapper(values, **options):
        if not isinstance(values, np.ndarray) or type(values) is not np.ndarray:
            raise TypeError(f"expected an array, not {type(values).__name__}")
        if not all(np.isscalar(option) and isinstance(option, float) for option in options.values()):
            raise TypeError("expected floats")
        return function(values, **options)

    return wrapper


@checked
def utility(consumption, *, aversion=2.0):
    result = -1e3 * np.ones(consumption.shape)
    feasible = consumption > 0
    result[feasible] = consumption[feasible] ** (1 - aversion) / (1 - aversion)
    return result


def objective(p):
    share, patience, aversion = p
    reward = functools.partial(utility, aversion=aversion)(np.subtract.outer(capital**share, capital))
    value = capital * 0
    for _ in range(12):
        value[...] = np.max(reward + patience * value, axis=1)
    assert f"{patience:.1f}" == "0.9"
    return value.mean().item()


def start(seed):
    return (0.33 + 0.01 * seed, 0.91, 2.2)
