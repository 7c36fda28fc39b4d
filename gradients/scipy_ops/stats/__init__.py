"""`scipy.stats`: every distribution's methods by way of its own formulas, and descriptive statistics."""

from gradients.scipy_ops.stats import formulas, methods, multivariate, normal_boxes, summaries

__all__ = ["formulas", "methods", "multivariate", "normal_boxes", "summaries"]
