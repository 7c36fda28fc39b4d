import traceback

import numpy as np
import pytest

import autodiff as ad


def inner(x):
    return x @ np.ones(5)


def loss(x):
    return np.sum(inner(np.sin(x)))


@pytest.mark.parametrize(
    "call",
    [
        ad.grad(loss),
        ad.hessian(loss),
        ad.vmap(ad.checkpoint(lambda x: ad.grad(loss)(x * np.ones(2)))),
        lambda x: ad.scan(lambda carry, row: (carry + loss(x * row), None), 0.0, x),
        lambda x: ad.check_gradient(loss, x),
        lambda x: ad.Tape().call(loss, x),
    ],
)
def test_a_traceback_has_the_users_frames_alone(call, monkeypatch):
    def frames():
        with pytest.raises(ValueError) as caught:
            call(np.ones(2))
        return traceback.extract_tb(caught.value.__traceback__)

    monkeypatch.delenv("AUTODIFF_FULL_TRACEBACK", raising=False)
    short = frames()
    assert {frame.filename for frame in short} == {__file__}
    assert [frame.name for frame in short[-2:]] == ["loss", "inner"]
    monkeypatch.setenv("AUTODIFF_FULL_TRACEBACK", "1")
    assert len(frames()) > len(short)
