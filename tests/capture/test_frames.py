import math
import pickle

import numpy as np
import pytest

import autodiff as ad

pd = pytest.importorskip("pandas")
TABLE = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": [0.5, np.nan, 3.0], "c": [2, 1, 0]}, index=[5, 3, 1])
STATISTICS = ("sum", "mean", "min", "max", "var", "std")
GROUPS = np.array([2, 0, 0, 2, 1, 1, 0, 1])


def series(x):
    scales = pd.Series([1, 2, np.nan, 4, 3, 7, 5, 1.5], pd.date_range("2020-01-01", periods=8))
    return np.sin(scales * x[0]) * x[1] + x[2]


USES = [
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
    lambda x: (x * TABLE.a + TABLE.a.sort_index()).sum(),
    lambda x: (x * TABLE.a).reindex([1, 7, 5]).fillna(x[0]).prod(),
    lambda x: TABLE.assign(d=x).d.sum() + pd.concat([TABLE.a * x, TABLE.b]).mean(),
    lambda x: pd.DataFrame({"u": x, "v": x**2, "w": 1}).sum(axis=1).iloc[1],
    lambda x: pd.DataFrame(np.outer(x, x), columns=list("pqr")).T.loc["q"].cumprod().sum(),
    lambda x: pd.Series([x[0], 2.0, x[1] * x[2]]).std() + pd.Series({"k": x[0], "m": x[1]})["m"],
    lambda x: np.cumprod(TABLE.b * x).sum() + np.max(TABLE.b * x),
    lambda x: (TABLE * x[0]).apply(lambda column: column.max() * x[1]).sum(),
    lambda x: TABLE.a.apply(lambda a: math.exp(a * x[0])).sum() + (TABLE.a * x).map(math.sin).sum(),
    lambda x: TABLE.apply(lambda row: row.a * x[0] + row.c * x[1], axis=1).sum(),
    lambda x: (TABLE.a * x).where(TABLE.c > 0, x[0]).clip(upper=2).sum() + (TABLE.b * x).dropna().iloc[1],
    lambda x: (TABLE.a * x).sort_values().iloc[0] + (TABLE.a * x).median() + (TABLE.a * x).quantile(0.3),
    lambda x: TABLE.assign(d=x).merge(TABLE, on="c").d.iloc[1] + TABLE.join(pd.Series(x, [1, 3, 9], name="e")).e.sum(),
    lambda x: (TABLE.a * x).corr(TABLE.a) + (TABLE.a * x).cov(TABLE.a) + (TABLE.a * x).pct_change().sum(),
    *[
        lambda x, use=use: (use(series(x)) ** 2).sum()
        for use in (
            *[lambda s, how=how: getattr(s.rolling(3, min_periods=2), how)() for how in STATISTICS],
            *[lambda s, how=how: getattr(s.groupby(GROUPS), how)() for how in (*STATISTICS, "prod", "cumsum")],
            lambda s: s.expanding().mean(),
            lambda s: s.resample("3D").mean(),
            lambda s: s.groupby(GROUPS).transform("mean") - s.shift(1),
            lambda s: s.diff(2) + s.ffill() * s.bfill(limit=1),
            lambda s: s.interpolate(),
            lambda s: s.dropna().ewm(span=3).mean() + s.dropna().ewm(alpha=0.3, adjust=False).mean(),
            lambda s: s.to_frame("v").assign(g=GROUPS).groupby("g").v.sum(),
        )
    ],
]


@pytest.mark.parametrize("f", USES)
def test_pandas_keeps_its_own_meaning(agrees, f):
    agrees(f)


@pytest.mark.parametrize("f", USES[::5])
def test_pandas_compiles(compiles, f):
    compiles(f)


def test_a_plan_reads_the_columns_afresh_and_guards_the_labels():
    table = TABLE.copy()
    fast = ad.jit(lambda x: x * table.a[5] + table.c.iloc[0])
    assert fast(2.0) == 4
    table.loc[5, "a"] = 4.0
    assert fast(2.0) == 10 and fast.explain(2.0).traces == 1
    table.loc[5, "c"] = 7
    assert fast(2.0) == 15
    table.index = [1, 5, 3]
    assert fast(2.0) == 11
    table.columns = ["b", "c", "a"]
    assert fast(2.0) == 2.5


def test_a_plan_returns_frames():
    fast = ad.jit(lambda x: TABLE.assign(d=TABLE.a * x))
    for x in (2.0, 3.0):
        pd.testing.assert_frame_equal(fast(x), TABLE.assign(d=TABLE.a * x))
    assert fast.explain(2.0).compiled


def filled_in_a_loop(x):
    level = pd.Series(0.0, range(30))
    for day in range(1, 30):
        level.iloc[day] = level.iloc[day - 1] * x[0] + x[1]
    return level.sum()


def test_a_fresh_series_is_filled_in_a_loop(agrees):
    agrees(filled_in_a_loop)


def test_an_old_frame_is_written_to_and_left_plain(agrees):
    table = TABLE.copy()

    def f(x):
        table.loc[3, "a"] = x[0]
        table["d"] = table.a * x[1]
        table.iloc[0, 1] = x[2] ** 2
        return (table.sum() ** 2).sum()

    agrees(f)
    ad.grad(f)(np.array([3.0, 2.0, 4.0]))
    assert pickle.loads(pickle.dumps(table)).loc[[5, 3], ["a", "b", "d"]].fillna(0).values.tolist() == [
        [1, 16, 2],
        [3, 0, 6],
    ]


def test_a_series_may_be_the_result():
    assert np.array_equal(ad.jacobian(lambda x: x * TABLE.a)(np.ones(3)), np.diag(TABLE.a))


@pytest.mark.parametrize(
    "use", [lambda s: s.rolling(3).skew(), lambda s: s.astype("Float64"), lambda s: s.ewm(2).mean()]
)
def test_compiled_parts_without_a_rule_are_refused(use):
    with pytest.raises(ad.Error):
        ad.grad(lambda x: use(series(x)).sum())(np.ones(3))
