"""Functions in, functions out. Start reading at `recorded`."""
