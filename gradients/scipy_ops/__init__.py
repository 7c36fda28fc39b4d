"""SciPy: one module or package per SciPy module, imported on first use."""
