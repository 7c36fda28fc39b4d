"""Nash-Sutcliffe misfit of a bucket model whose forcing is a pandas table."""

import numpy as np
import pandas as pd

rng = np.random.default_rng(7)
table = pd.DataFrame({"rain": rng.gamma(0.8, 6, 25), "heat": rng.uniform(1, 3, 25), "flow": rng.uniform(1, 4, 25)})


def objective(p):
    effective = table["rain"] * p["catch"] - p["evaporation"] * table.heat
    store, flow = 20.0, []
    for water in np.asarray(effective):
        store = max(store + water, 0.0)
        flow.append(p["k"] * store ** p["power"])
        store -= flow[-1]
    misfit = table.flow - np.array(flow)
    return (misfit**2).sum() / table["flow"].var() + np.dot(table[["rain", "heat"]], [p["k"], p["power"]]).mean()


def start(seed):
    return {"catch": 0.8 + 0.02 * seed, "evaporation": 0.5, "k": 0.05, "power": 1.2}
