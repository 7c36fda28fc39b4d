"""Prediction-error likelihood of a damped-trend state-space model with missing observations."""

import numpy as np
from numpy.linalg import det, inv

rng = np.random.default_rng(2)
level = np.cumsum(0.2 + 0.3 * rng.normal(size=40))
obs = level[:, None] * np.array([1.0, 0.6]) + 0.5 * rng.normal(size=(40, 2))
obs[[7, 8, 23]] = np.nan


class KalmanFilter:
    def __init__(self, F, H, Q, R):
        self.F, self.H, self.Q, self.R = F, H, Q, R
        self.x = np.zeros(2)
        self.P = 10 * np.eye(2)
        self.loglik = 0.0

    def predict(self):
        self.x = self.F @ self.x
        self.P = self.F @ self.P @ self.F.T + self.Q

    def update(self, z):
        v = z - self.H @ self.x
        S = self.H @ self.P @ self.H.T + self.R
        K = self.P @ self.H.T @ inv(S)
        self.x += K @ v
        self.P -= K @ self.H @ self.P
        self.loglik -= 0.5 * (np.log(det(2 * np.pi * S)) + v @ inv(S) @ v)


def objective(theta):
    F = np.array([[1, 1], [0, np.tanh(theta[0])]])
    H = np.array([[1, 0], [theta[1], 0]])
    kf = KalmanFilter(F, H, np.diag(np.exp(theta[2:4])), np.exp(theta[4]) * np.eye(2))
    for z in obs:
        kf.predict()
        if not np.isnan(z).any():
            kf.update(z)
    return -kf.loglik


def start(seed):
    return np.array([1.0, 0.5, -2.0, -3.0, -1.0]) + 0.1 * np.random.default_rng(seed).normal(size=5)
