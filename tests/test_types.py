"""What type checkers are to make of the public functions. It also runs, and `tools/check_manual_types.py` checks it."""

from typing import Any, assert_type

import numpy as np
import pytest

import autodiff as ad


def loss(x: float, *, scale: float = 1.0) -> float:
    return scale * x * x


@ad.custom_gradient
def clipped(x: float) -> tuple[float, Any]:
    return x, lambda g: np.clip(g, -1, 1)


def test_transforms_keep_their_functions_signature() -> None:
    assert assert_type(ad.jit(loss)(2.0, scale=3.0), float) == 12
    assert assert_type(ad.jit(ad.value_and_grad(loss))(2.0), tuple[float, Any]) == (4, 4)
    assert assert_type(ad.checkpoint(loss)(2.0), float) == 4
    assert assert_type(clipped(2.0), float) == 2
    assert ad.hvp(loss)(2.0, 1.0, scale=3.0) == 6
    with pytest.raises(TypeError):  # An ignore that is not needed is an error.
        ad.jit(ad.grad(loss))(2.0, rate=3.0)  # type: ignore[call-arg]


def test_numpys_own_functions_can_be_transformed() -> None:
    x = np.ones(3)
    assert ad.grad(np.sum)(x).shape == ad.jit(np.sin)(x).shape == ad.vmap(np.sin)(x).shape == (3,)
    assert ad.jacobian(np.sin)(x).shape == (3, 3)


def test_tensors_have_operators() -> None:
    w = ad.Variable(np.ones(2))
    assert np.sum(1 - w * 2.0 + w @ w / w**2) > 0


def test_the_version_and_the_warning_are_public() -> None:
    assert assert_type(ad.__version__, str)[0].isdigit() and issubclass(ad.NotCompiledWarning, UserWarning)
