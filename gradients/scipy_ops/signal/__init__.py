"""`scipy.signal`. Convolutions and recursive filters have rules; the rest is SciPy's own Python on top of them."""

from gradients.scipy_ops.signal import convolutions, filters, peaks, spectra

__all__ = ["convolutions", "filters", "peaks", "spectra"]
