"""Each result of each entry has NumPy's own structure, shape, dtype and value. The table's tests see only a vector."""

import inspect

import numpy as np
import pytest

import autodiff as ad
import gradients
from gradients.sampling import Draw
from gradients.traced import map_nested, observe, traced_within

ENTRIES = {
    name: entry
    for name, entry in gradients.table().items()
    if entry.sample and inspect.unwrap(entry.call).__module__.startswith("gradients.numpy_ops")
}


def leaves(results):
    found = []
    return map_nested(lambda x: found.append(np.asarray(observe(x))), results), found


@pytest.mark.parametrize("name", ENTRIES)
def test_results_match_numpy(name):
    entry = ENTRIES[name]

    def dispatched(*args, **kwargs):
        traced = traced_within((args, kwargs))
        return (
            traced[0].__array_function__(entry.function, (), args, kwargs)
            if traced
            else entry.function(*args, **kwargs)
        )

    for seed, dtype in enumerate([np.float32, np.complex64, np.float64] * 3):
        draw = Draw(seed, dtype)
        structure, wanted = leaves(entry.sample(entry.function, draw))
        with ad.Tape() as tape:
            own, found = leaves(entry.sample(dispatched, Draw(seed, dtype, [tape.watch(x) for x in draw.drawn])))
        assert own == structure
        for ours, theirs in zip(found, wanted):
            tolerance = 1e-9 if dtype is np.float64 else 1e-3
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
