"""Families of primitives. A family gives its ops their shapes, their batching and their dependence."""

from gradients.families.axes import AlongAxis, Reduction
from gradients.families.contraction import Contraction
from gradients.families.elementwise import Elementwise
from gradients.families.index_map import IndexMap
from gradients.families.matrix import Matrix

__all__ = ["AlongAxis", "Contraction", "Elementwise", "IndexMap", "Matrix", "Reduction"]
