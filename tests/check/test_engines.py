"""Claims from PyTorch and JAX, where they are installed."""

import numpy as np
import pytest

from autodiff import Error, check_gradient

X = np.array([0.3, 0.7, 1.1])


def test_torch():
    torch = pytest.importorskip("torch")
    assert check_gradient(lambda x: torch.sin(x).sum(), X, grad="torch", order=2).source == "PyTorch"
    assert check_gradient(lambda x: torch.softmax(x, 0), torch.tensor(X, dtype=torch.float32, requires_grad=True))
    assert check_gradient(lambda p: (p["z"] ** 3).real.sum(), {"z": X + 0.5j, "unused": X}, grad="torch", order=2)
    assert check_gradient(torch.exp, X + 0.5j, grad="torch")
    assert check_gradient(lambda x: torch.sin(x).sum(), torch.tensor(X), grad=torch.cos)
    assert check_gradient(lambda x: (x * x.detach()).sum(), X, grad="torch").pattern == "factor"


def test_jax():
    jax = pytest.importorskip("jax")
    jnp = jax.numpy
    report = check_gradient(lambda x: jnp.sin(x).sum(), X, grad="jax", order=2, compiled=True)
    assert (report.verdict, report.source) == ("pass", "JAX")
    assert check_gradient(jnp.exp, jnp.asarray(X + 0.5j))
    assert check_gradient(lambda x: (x * jax.lax.stop_gradient(x)).sum(), X, grad="jax").pattern == "factor"


@pytest.mark.parametrize(("library", "module"), [("torch", "torch"), ("jax", "jax.numpy")])
def test_a_function_of_another_library_gets_its_engine_suggested(library, module):
    space = {"xp": pytest.importorskip(module)}
    with pytest.raises(Error, match=f"--grad {library}"):
        check_gradient(eval("lambda x: xp.sum(xp.sin(x))", space), np.ones(2))
