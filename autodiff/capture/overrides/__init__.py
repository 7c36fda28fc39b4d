"""Stand-ins for callables that NumPy does not dispatch. Without tensors, each does just what its original does."""

from autodiff.capture.overrides import arrays, callbacks, draws, language, libraries, mathematics

__all__ = ["arrays", "callbacks", "draws", "language", "libraries", "mathematics"]
