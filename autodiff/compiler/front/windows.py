"""Windows with a run-time start and count, and the masks `iota < count` that keep their padding out."""

from __future__ import annotations

from collections.abc import Sequence

from autodiff.compiler.front.algebra import apply, cast
from autodiff.compiler.front.indexing import SelectedTerms, in_range
from autodiff.compiler.front.terms import INDEX, Axis, Shape, Shifted, Term
from autodiff.compiler.front.views import broadcast, iota, place, uniform
from autodiff.graph.windows import Span, window_shape
from gradients import keys


def select(source: Shape, key: keys.Key, operands: Sequence[Term]) -> tuple[SelectedTerms, list[Term]]:
    """The entries of a window, and the masks of those that are no padding."""
    shape, supply = window_shape(source, key), iter(operands)
    axes: list[Axis | Shifted | int] = []
    indices: list[Term] = []
    masks: list[Term] = []
    target = 0
    for entry, extent in zip(key, source):
        if type(entry) is Span:
            start, count = cast(next(supply), INDEX), cast(next(supply), INDEX)
            axes.append(Shifted(len(indices), len(indices) + 1, ((target, entry.step),)))
            indices += [_fitted(start, count, entry, extent), count]
            if uniform(count) is None or uniform(count) < entry.size:
                masks.append(place(apply("less", iota(count.scope.table, entry.size), count), [target], shape))
        elif type(entry) is slice:
            span = range(*entry.indices(extent))
            axes.append(Axis(span.start, ((target, span.step),)[: len(span) > 1]))
        elif entry is keys.INDEX:
            axes.append(len(indices))
            indices.append(in_range(next(supply), len(axes) - 1, extent))
        else:
            axes.append(Axis(entry % extent))
        target += type(entry) in (Span, slice)
    return SelectedTerms(shape, tuple(axes), tuple(broadcast(x, shape) for x in indices)), masks


def _fitted(start: Term, count: Term, span: Span, extent: int) -> Term:
    """The nearest start from which the whole window lies within its axis, which makes every store safe."""
    ends = sorted([0, (span.size - 1) * span.step])
    if (known := uniform(start)) is not None and known + ends[0] >= 0 and known + ends[1] < extent:
        return start
    reach = apply("multiply", apply("subtract", apply("minimum", apply("maximum", count, 1), span.size), 1), span.step)
    if span.step > 0:
        return apply("minimum", apply("maximum", start, 0), apply("subtract", extent - 1, reach))
    return apply("minimum", apply("maximum", start, apply("negative", reach)), extent - 1)
