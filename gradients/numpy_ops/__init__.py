"""The rest of NumPy: one module or package per NumPy module, imported on first use."""
