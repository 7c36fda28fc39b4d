import numpy as np
import pytest

import autodiff as ad

pd = pytest.importorskip("pandas")
TABLE = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": [0.5, np.nan, 3.0], "c": [2, 1, 0]}, index=[5, 3, 1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: ((TABLE.a * x[0] - TABLE["b"]) ** 2).sum(),
        lambda x: np.mean(np.exp(x[0] * TABLE.b)) + np.std(x * TABLE.a),
        lambda x: (x - TABLE.a).std() + (TABLE.b / x).var() + (TABLE.b * x).abs().max(),
        lambda x: (TABLE * x).sum()["b"] + (TABLE * x).mean(axis=1).loc[3] + (TABLE * x).c.iloc[0],
        lambda x: (TABLE[["a", "c"]] @ x[:2])[5] + TABLE.a.dot(x) + TABLE.a.mul(x[0]).to_numpy()[2],
        lambda x: (x * TABLE.a)[x * TABLE.a > 1].sum() + (x * TABLE.b).cumsum()[1],
        lambda x: np.dot(TABLE.a, x) + np.sum(np.where(TABLE.c > 0, TABLE.a * x, 0)) + TABLE.a.values @ x,
        lambda x: x[0] * (np.ones(3) * TABLE.a).rolling(2).mean().iloc[-1],
        lambda x: (pd.Series(x, TABLE.index) * TABLE.b).std(),
        lambda x: sum(row.a * x[0] for row in TABLE.itertuples()),
    ],
)
def test_pandas_data_keeps_its_own_meaning(agrees, f):
    agrees(f)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x * TABLE.a + TABLE.a.sort_index()).sum(),
        lambda x: (x * TABLE.a).rolling(2).mean().sum(),
        lambda x: TABLE.assign(d=x).d.sum(),
    ],
)
def test_what_would_differ_from_pandas_is_refused(f):
    with pytest.raises(ad.Error):
        ad.grad(f)(np.ones(3))
