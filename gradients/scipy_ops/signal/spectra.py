"""Spectral estimates and resampling, all of which are SciPy's own Python over Fourier transforms."""

from __future__ import annotations

from typing import Any

from scipy import signal

from gradients.scipy_ops.following import followed


def _sample_segments(f: Any, draw: Any) -> Any:
    x = draw.array(draw.pick(12, (2, 12)), complex=True)
    return f(x, nperseg=6, return_onesided=x.dtype.kind == "f")[-1]


for _function in (signal.welch, signal.stft, signal.spectrogram):
    followed(_function, _sample_segments)
for _function in (signal.csd, signal.coherence):
    followed(_function, lambda f, draw: f(draw.array(12), draw.array(12), nperseg=6)[-1])
followed(signal.periodogram, lambda f, draw: f(draw.array(8), detrend=draw.pick("constant", "linear"))[-1])
followed(signal.istft, lambda f, draw: f(draw.array((4, 5), complex=True))[-1])
followed(signal.detrend, lambda f, draw: f(draw.array((4, 5)), draw.axis(2), draw.pick("linear", "constant")))
followed(signal.hilbert, lambda f, draw: f(draw.array((2, 5)), draw.pick(None, 6)))
followed(signal.resample, lambda f, draw: f(draw.array((6, 2), complex=True), draw.pick(4, 5, 9)))
followed(signal.freqz, lambda f, draw: f(draw.array(3), [1, 0.5], worN=4)[-1])
