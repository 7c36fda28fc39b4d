"""Gradients as more graph: the nodes between sources and targets are replayed on a tape, which is then swept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.graph.function import pinned
from autodiff.graph.leaves import output
from autodiff.graph.node import Node, is_smooth, topological_order
from autodiff.tape import reverse
from autodiff.tape.boundary import as_seed
from autodiff.tape.recording import Recording, Taped
from autodiff.tape.sweep import Care
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.tensor.trees import flatten, flatten_like
from gradients import Error, Spec
from gradients.custom import conjugated
from gradients.traced import filled, spec_of, zeros
