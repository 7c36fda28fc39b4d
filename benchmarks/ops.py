"""Each op's eager gradient against its own forward time. docs/op-speed.md has the method and the figures.

python benchmarks/ops.py [pattern] [--seed N]
"""

import argparse
import collections
import re
import statistics
import time
import warnings
from typing import NamedTuple

import numpy as np
from enlarge import large_calls
from threadpoolctl import threadpool_limits

import autodiff as ad
import autodiff.ops
import gradients

LIMIT = 5
ELEMENTS, SECONDS = 1_000_000, 0.02

# Why an op may take over five times both its forward call and a copy. The first pattern that matches counts.
REASONS = {
    "comparisons": r"m(ax|in)$|m(ax|in)imum|fm(ax|in)|ptp|clip|quantize|segment_m|_pool|relu|bin_edges|grey_",
    "ranks": r"sort|partition|unique|(union|set....?|intersect)1d|median|medfilt|percentile|rank_filter|iqr",
    "products": r"prod$|multiply\.(reduce|accumulate)",
    "Python loops": r"numpy\.poly(div|val)?$|coherence|csd|freqz|istft|unstack",
    "matrix functions": r"linalg\.(expm|logm|fractional|(cos|sin|tan)h?m)",
    "factorisations": r"linalg\.(det|qr|lu|eig|inv|cho|solve)|nnls",
    "quadrature": r"special\.(.*inc|.*dtr|_nbinom|kv|ellipj)|rv_continuous",
    "dearer slopes": r"scipy\.special|numpy\.(arc|cbrt|(cos|sin|tan)h|power)",
    "filters": r"scipy\.signal|ndimage\.(?!map_)|convolve|correlate|conv2d",
    "repeated entries": r"toeplitz|hankel|circulant|convolution_matrix|[cp]dist|distance_matrix|squareform|window",
    "little read": r"\.at$|\.diag|trace$|take$|\.i?(r|h)fft|\.i?d[cs]t|resize|as_strided|map_coordinates",
    "few passes": r"numpy\.|ops\.|fft|simpson|spatial|stats|khatri|fiedler|leslie|companion|block_diag|linalg\.norm",
}


class Times(NamedTuple):
    """Milliseconds for the plain call, for one copy of its operands and results, and for its value and gradient."""

    forward: float
    copy: float
    gradient: float

    @property
    def job(self):
        return max(self.forward, self.copy)


def best(run):
    """The least processor time of two to seven runs, in milliseconds."""
    times = []
    while len(times) < 2 or (sum(times) < 0.05 and len(times) < 7):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return 1e3 * min(times)


def measure(call):
    scratch = [x.copy() for x in call.point]
    rng = np.random.default_rng(0)
    weights = [rng.uniform(0.5, 1, x.shape).astype(x.dtype) for x in map(np.asarray, call(*scratch))]
    return Times(
        best(lambda: call(*scratch)),
        best(lambda: [x.copy() for x in (*call.point, *weights)]),
        best(lambda: ad.vjp(call, *call.point)[1](weights)),
    )


def verdict(name, times):
    if times.gradient <= LIMIT * times.forward:
        return "within the limit"
    if times.gradient <= LIMIT * times.copy:
        return "cheaper than a copy"
    return next((reason for reason, pattern in REASONS.items() if re.search(pattern, name)), "NO REASON")


def slowest_call(name, entry, seed):
    """Time and print each large call of an entry; return the times of the one that is slowest beside its job."""
    found = []
    for large, small in large_calls(entry, seed, ELEMENTS, SECONDS):
        try:
            times, tenth = measure(large), measure(small)
        except (ad.Error, MemoryError) as error:
            print(f"{name}({large}) failed: {getattr(error, 'cause', error)}")
            continue
        # How much faster the gradient grows than its job, which is at least linear.
        growth = times.gradient / tenth.gradient / max(10, times.job / tenth.job)
        figures = f"{times.gradient / times.job:7.1f} {growth:6.1f}", *[f"{x:8.2f}" for x in times]
        print(*figures, f" {name}({large}): {verdict(name, times)}", flush=True)
        found.append(times)
    return max(found, key=lambda times: times.gradient / times.job, default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of the ops")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples' axes and options")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ratios, skipped = collections.defaultdict(list), []
    print("  ratio growth  forward     copy gradient")
    for name, entry in gradients.table().items():
        if entry.sample and re.search(options.pattern, name):
            if times := slowest_call(name, entry, options.seed):
                ratios[verdict(name, times)].append(times.gradient / times.job)
            else:
                skipped.append(name)
    print("\n ops  median   worst")
    for reason, group in sorted(ratios.items(), key=lambda item: -len(item[1])):
        print(f"{len(group):4} {statistics.median(group):7.1f} {max(group):7.1f}  {reason}")
    print(f"{len(skipped):4} have no large call:", *skipped)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
