"""The node of an assignment to a `Variable`."""

from autodiff.graph.leaves import Structural
from gradients.traced import spec_of

assign = Structural("assign", lambda value, **_: value, lambda g, x, **_: g, infer=lambda x, **_: spec_of(x))
"""`assign(value, variable=, order=)` is `value`. A run that needs it stores that in the variable when it ends."""
