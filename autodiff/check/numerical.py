"""`numerical_gradient`: central differences whose steps are chosen entry by entry."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.check.api import Arguments, finite_point, require_functions
from autodiff.check.engines import compile_warm
from autodiff.check.layout import Layout
from autodiff.differences.problem import Array, Problem, norm
from autodiff.differences.slopes import measure, quietly
from autodiff.tensor.tracebacks import without_our_frames
from gradients import Error


@without_our_frames
def numerical_gradient(
    f: Callable[..., Any], x: Any, *args: Any, argnums: int | Sequence[int] = 0, compiled: bool = False
) -> Any:
    """The gradient of `f(x, *args)` from its values alone. Each entry takes about 20 calls of `f`.

    Args:
        f: A function with a real result. An array result is summed first.
        x: Its first argument.
        *args: Its further arguments.
        argnums: The argument, or the tuple of arguments, to differentiate.
        compiled: Whether to run `f` through `jit`.

    Returns:
        The gradient, in the structure, shapes and dtypes of that argument.
    """
    require_functions(f)
    arguments = Arguments((x, *args), argnums)
    inputs = Layout(arguments.point, "The point")
    flat = finite_point(inputs, arguments.point)
    function = compile_warm(arguments.bind(f, traced=True)) if compiled else arguments.bind(f)
    with quietly():
        result = function(inputs.tree(flat))
        outputs = Layout(result, "The function's result")
        value = outputs.flat(result)
        if 2 in outputs.widths or not np.isfinite(value).all():
            raise Error(f"The function's result is {result!r:.80}.", "differentiate a result that is real and finite.")
        rng = np.random.default_rng(0)

        def assuming(estimate: Array) -> Problem:
            return Problem(
                lambda point: float(np.sum(outputs.flat(function(inputs.tree(point))) - value)),
                lambda point: estimate,
                flat,
                claimed=estimate,
                magnitude=norm(value),
                bits=inputs.bits,
                output_bits=int(outputs.bits.min()),
                rng=rng,
            )

        slopes = measure(assuming, len(flat)).slopes
    if np.isnan(slopes).any():
        label = inputs.label("x", int(np.argmax(np.isnan(slopes))))
        raise Error(f"The function has no finite value on either side of {label}.", "move the point inside its domain.")
    return inputs.tree(slopes)
