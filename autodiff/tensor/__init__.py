"""Values that intercept NumPy, and the mutable handle that user code holds. Start reading at `value`."""
