"""`scipy.ndimage`. Its Python is followed; the rules are for the compiled calls beneath, which fill an `output`."""

from gradients.scipy_ops.ndimage import filters, interpolation, ranks

__all__ = ["filters", "interpolation", "ranks"]
