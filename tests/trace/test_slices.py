"""Slices and arrays whose lengths change from pass to pass. Each loop must be traced once, and agree with the tape."""

import math

import numpy as np
import pytest
from scipy.special import logsumexp

import autodiff as ad

N = 40
GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.uniform(0.2, 1, (2, N, N))
ENDS = np.r_[0, np.cumsum(GENERATOR.poisson(2, N))]
COLUMNS = GENERATOR.integers(0, N, ENDS[-1])
ENTRIES = GENERATOR.random(ENDS[-1])


def cholesky(x):
    a, low = x @ x.T / N + np.eye(N), np.zeros((N, N))
    for i in range(N):
        for j in range(i + 1):
            rest = a[i, j] - low[i, :j] @ low[j, :j]
            low[i, j] = math.sqrt(rest) if i == j else rest / low[j, j]
    return np.sum(np.sin(low))


def cholesky_by_columns(x):
    a, low = x @ x.T / N + np.eye(N), np.zeros((N, N))
    for j in range(N):
        low[j, j] = np.sqrt(a[j, j] - np.sum(low[j, :j] ** 2))
        low[j + 1 :, j] = (a[j + 1 :, j] - low[j + 1 :, :j] @ low[j, :j]) / low[j, j]
    return np.sum(np.sin(low))


def elimination(x):
    a = x + 4 * np.eye(N)
    for k in range(N - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.sum(np.sin(a))


def elimination_with_pivots(x):
    a, b = x.copy(), x[0] ** 2
    for k in range(N - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        a[[k, p]] = a[[p, k]]
        b[k], b[p] = b[p], b[k]
        for i in range(k + 1, N):
            factor = a[i, k] / a[k, k]
            a[i, k:] -= factor * a[k, k:]
            b[i] -= factor * b[k]
    y = np.zeros(N)
    for i in reversed(range(N)):
        y[i] = (b[i] - np.dot(a[i, i + 1 :], y[i + 1 :])) / a[i, i]
    return y @ y


def householder(x):
    r = x + np.eye(N)
    for k in range(N - 1):
        v = r[k:, k].copy()
        v[0] += np.sign(v[0]) * np.linalg.norm(v)
        v /= np.linalg.norm(v)
        r[k:, k:] -= 2 * v[:, None] * (v @ r[k:, k:])
    return np.sum(np.diag(r) ** 2 * np.arange(N))


def reflections_as_matrices(x):
    r = x + np.eye(N)
    for k in range(N - 1):
        unit = np.zeros(N - k)
        unit[0] = 1
        v = r[k:, k] + np.linalg.norm(r[k:, k]) * unit
        r[k:, k:] = (np.eye(len(v)) - 2 * np.outer(v, v) / (v @ v)) @ r[k:, k:]
    return np.sum(np.diag(r) ** 2 * np.arange(N))


def gram_schmidt(x):
    q = np.zeros((N, N))
    for j in range(N):
        v = x[:, j] + np.eye(N)[j] - q[:, :j] @ (q[:, :j].T @ x[:, j])
        q[:, j] = v / np.linalg.norm(v)
    return np.sum(q * Y)


def memory_kernel(x):
    h, decay = np.ones(N), x[0]
    for t in range(1, N):
        h[t] = np.tanh(np.sum(h[:t] * decay[-t:]) / t + h[:t][::-1] @ x[1, :t] / N)
    return h @ h


def levinson(x):
    r, a = np.exp(-np.cumsum(x[0])), np.zeros(N)
    error = 2.0
    for k in range(1, N):
        reflection = (r[k] - a[1:k] @ r[k - 1 : 0 : -1]) / error
        a[1:k] = a[1:k] - reflection * a[k - 1 : 0 : -1]
        a[k] = reflection
        error *= 1 - reflection**2
    return error + a @ a


def running_statistics(x):
    total = 0.0
    for t in range(2, N):
        recent = x[max(0, t - 7) : t, :3]
        total += np.sum(recent.mean(axis=0) * recent.std()) + recent.max() + np.var(np.log(recent), ddof=1)
        total += logsumexp(x[1, :t]) + np.prod(x[2, t:]) + np.cumsum(x[3, :t])[-2] + max(x[4, :t]) + sum(x[5, t:])
        total += np.sum(np.diff(x[6, :t]) ** 2) + np.sum(np.where(x[7, :t] > 0.5, x[8, :t], 0)) * recent.size
    return total


def compressed_rows(x):
    y = np.zeros(N)
    for i in range(N):
        y[i] = ENTRIES[ENDS[i] : ENDS[i + 1]] @ x[0][COLUMNS[ENDS[i] : ENDS[i + 1]]]
    return y @ y


def compressed_rows_entry_by_entry(x):
    y = x[1].copy()
    for i in range(N):
        row, total = slice(ENDS[i], ENDS[i + 1]), 0.0
        for column, entry in zip(COLUMNS[row], ENTRIES[row]):
            total += entry * y[column]
        y[i] = np.sin(total + x[0, i])
    return y @ y


def compressed_columns(x):
    y, z = np.zeros(N), np.zeros(N)
    for j in range(N):
        start, stop = ENDS[j], ENDS[j + 1]
        y[COLUMNS[start:stop]] += ENTRIES[start:stop] * x[0, j]
        np.add.at(z, COLUMNS[start:stop], np.log(ENTRIES[start:stop] * x[1, j]))
    return y @ y + z @ z


def binomial_tree(x):
    values = np.maximum(x[0] - 0.5, 0)
    for i in range(N - 1, 0, -1):
        values = x[1, 0] * values[1:] + x[1, 1] * values[:-1]
        values = np.maximum(values, 0.01 * x[1, 2] ** np.arange(i))
    return np.log(values[0])


def until_one_is_left(x):
    points = x[:, :2]
    while len(points) > 1:
        points = (1 - x[0, 0]) * points[:-1] + x[0, 0] * points[1:]
    return np.sum(points[0] ** 2)


def growing(x):
    found = x[0, :1]
    for t in range(N):
        found = np.append(found, np.sin(np.mean(found) + x[1, t]))
    return found @ found


def filled_by_an_inner_loop(x):
    total = 0.0
    for i in range(1, N):
        row = np.ones(i + 1)
        for j in range(1, len(row)):
            row[j] = np.cos(row[j - 1] * x[i, j])
        total += row[-1] * row.mean()
    return total


def batches_with_a_short_last_one(x):
    w, data = x[0, :3], x.reshape(-1, 4)[:391]
    for start in range(0, len(data), 12):
        batch = data[start : start + 12]
        w = w - 0.1 * batch[:, :3].T @ (batch[:, :3] @ w - batch[:, 3]) / len(batch)
    return w @ w


def views_see_later_writes(x):
    a, total = x.copy(), 0.0
    for i in range(1, N):
        row = a[i, :i]
        a[i, 0] = a[i - 1, i]
        row[1:] *= row[0]
        row += 1
        total += np.sum(a[i, : i + 1] * np.flip(a[i - 1, : i + 1]))
    return total


def moving_blocks(x):
    out = x.copy()
    for i in range(N - 12):
        out[i : i + 3, 2] += x[i : i + 3, None, 0] @ x[0, :1]
        out[i, i : i + 12] = np.sin(out[i : i + 12, i]) * x[i : i + 2, i : i + 2].sum()
    return np.sum(out**2)


def a_branch_picks_the_slice(x):
    total = 0.0
    for i in range(1, N - 1):
        part = x[i, :i] if x[i, i] > 0.6 else np.sqrt(x[i, i:])
        total += part.mean() * part[0]
    return total


PROGRAMS = [
    cholesky,
    cholesky_by_columns,
    elimination,
    elimination_with_pivots,
    householder,
    reflections_as_matrices,
    gram_schmidt,
    memory_kernel,
    levinson,
    running_statistics,
    compressed_rows,
    compressed_rows_entry_by_entry,
    compressed_columns,
    binomial_tree,
    until_one_is_left,
    growing,
    filled_by_an_inner_loop,
    batches_with_a_short_last_one,
    views_see_later_writes,
    moving_blocks,
    a_branch_picks_the_slice,
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_loop_over_changing_lengths_is_traced_once(program, agrees, unrolled):
    assert agrees(program, X, Y, rtol=1e-8) == 1
    assert unrolled() < 12


def test_an_end_that_is_no_integer_raises_as_in_numpy():
    def f(x):
        return sum(np.sum(x[0, i : x[1, 0] * N]) for i in range(N))

    with pytest.raises(TypeError, match="integer"):
        ad.jit(f)(X)


@pytest.mark.parametrize(
    "take",
    [lambda a, i: a[:, i], lambda a, i: a[i, 2:], lambda a, i: a[i, None], lambda a, i: a[..., i]],
    ids=["column", "part of a row", "new axis", "dots"],
)
def test_a_traced_index_beside_a_slice_gives_a_view(take, agrees):
    def f(x):
        a, total = x.copy(), 0.0
        for i in range(N):
            part = take(a, i)
            part[..., 1:] *= 0.5
            a[i, i] += 1.0
            total += np.sum(part**2)
        return total + np.sum(np.sin(a))

    assert agrees(f, X, Y, rtol=1e-8) == 1
