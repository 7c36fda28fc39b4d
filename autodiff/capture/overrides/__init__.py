"""Stand-ins for callables that NumPy does not dispatch. Each gives what the original gives when no tensor is in play."""

from autodiff.capture.overrides import arrays, callbacks, draws, language, mathematics

__all__ = ["arrays", "callbacks", "draws", "language", "mathematics"]
