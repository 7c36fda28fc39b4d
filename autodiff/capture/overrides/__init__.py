"""Stand-ins for callables that NumPy does not dispatch. Without tensors, each does just what its original does."""

from autodiff.capture.overrides import arrays, callbacks, compilers, draws, language, libraries, mathematics, threads

__all__ = ["arrays", "callbacks", "compilers", "draws", "language", "libraries", "mathematics", "threads"]
