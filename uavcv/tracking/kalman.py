"""A constant-velocity Kalman filter for boxes, which estimates its own noise levels.

A state has four independent coordinates: center x, center y, log width and log height. Noise is
relative to the box size and is learned from the innovations, so that no setting depends on the
resolution, the frame step or the speed of the objects.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray
from uavcv.imagery.camera_motion import transform_points

_LEARNING_RATE = 0.08
# A detector's boxes are often steady and sometimes jump, so noise is fitted to the 90th percentile.
_TAIL_PROBABILITY, _TAIL_QUANTILE = 0.1, 1.64
# A larger normalized innovation corrects a filter no more than this one does.
_MAX_INNOVATION = 2.0
# Student's t-distribution tolerates sudden turns and loose boxes.
_DEGREES_OF_FREEDOM = 4
_ACCELERATION_PER_SPEED = 0.15
_CAMERA_ERROR_PER_SIZE = 0.02
_MAX_GROWTH_RATE = 0.2


@dataclass
class NoiseModel:
    """Log standard deviations for each coordinate. Those of x and y are in box sizes."""

    measurement: FloatArray = field(default_factory=lambda: np.log([0.05] * 4))
    acceleration: FloatArray = field(default_factory=lambda: np.log([0.05, 0.05, 0.02, 0.02]))
    initial_velocity: FloatArray = field(default_factory=lambda: np.log([0.4, 0.4, 0.06, 0.06]))

    def update(self, innovations: FloatArray, previous_innovations: FloatArray) -> None:
        """Take a stochastic approximation step toward white innovations of unit variance.

        Consecutive innovations of equal sign indicate too little acceleration noise, and of
        opposite sign, too little measurement noise. A track's first has a predecessor of NaN.
        """

        def compute_step(gradients: FloatArray) -> FloatArray:
            return _LEARNING_RATE * gradients.sum(axis=0) / max(len(gradients), 1) ** 0.5

        is_first = np.isnan(previous_innovations[:, 0])
        excess = (np.abs(innovations) > _TAIL_QUANTILE).astype(np.float64) - _TAIL_PROBABILITY
        excess /= np.sqrt(_TAIL_PROBABILITY * (1 - _TAIL_PROBABILITY))
        correlation = np.sign(innovations * previous_innovations)
        acceleration = self.acceleration + compute_step((excess + correlation)[~is_first])
        measurement = self.measurement + compute_step((excess - correlation)[~is_first]) / 2
        initial_velocity = self.initial_velocity + 2 * compute_step(excess[is_first])
        self.acceleration = acceleration.clip(np.log(0.006), 0)
        self.measurement = measurement.clip(np.log(0.02), np.log(0.3))
        self.initial_velocity = initial_velocity.clip(self.acceleration + 0.5, np.log(4))

    def compute_measurement_variances(self, states: FloatArray) -> FloatArray:
        log_stds = np.tile(self.measurement, (len(states), 1))
        log_stds[:, :2] += states[:, 2:]
        return np.exp(2 * log_stds)


@dataclass
class BoxFilters:
    """The filters of N tracks. Each field has shape (N, 4)."""

    state: FloatArray
    velocity: FloatArray
    state_variance: FloatArray
    covariance: FloatArray
    """Between each coordinate and its velocity."""
    velocity_variance: FloatArray
    innovation: FloatArray
    """The last normalized innovation, or NaN before the first update."""

    @classmethod
    def from_measurements(cls, measurements: FloatArray, noise: NoiseModel) -> Self:
        return cls(
            measurements,
            np.zeros_like(measurements),
            noise.compute_measurement_variances(measurements),
            np.zeros_like(measurements),
            (_get_units(measurements) * np.exp(noise.initial_velocity)) ** 2,
            np.full_like(measurements, np.nan),
        )

    def apply_homography(self, homography: FloatArray) -> None:
        """Move the states into the coordinates of the next frame."""
        offsets = np.tile([[0.0, 0], [1, 0], [0, 1], [0, 0]], (len(self.state), 1, 1))
        offsets[:, 3] = self.velocity[:, :2]
        points = transform_points(self.state[:, None, :2] + offsets, homography)
        vectors = points[:, 1:] - points[:, :1]
        self.state[:, :2], self.velocity[:, :2] = points[:, 0], vectors[:, 2]
        self.state[:, 2:] += np.log(np.linalg.det(vectors[:, :2]).clip(0.1, 10))[:, None] / 2

    def predict(self, step: float, noise: NoiseModel) -> None:
        """Advance by `step`, in units of the usual frame interval."""
        # In perspective, an approaching object accelerates as it grows.
        growth_rate = self.velocity[:, 2:].mean(axis=1).clip(-_MAX_GROWTH_RATE, _MAX_GROWTH_RATE)
        self.velocity[:, :2] *= np.exp(growth_rate * min(step, 2))[:, None]
        self.state += self.velocity * step
        self.state[:, 2:] = self.state[:, 2:].clip(0, 12)
        units = _get_units(self.state)
        variance = (units * np.exp(noise.acceleration)) ** 2
        variance[:, :2] += (_ACCELERATION_PER_SPEED * self.velocity[:, :2]) ** 2
        self.state_variance += step * (
            2 * self.covariance + step * (self.velocity_variance + step * variance / 3)
        )
        self.state_variance[:, :2] += (_CAMERA_ERROR_PER_SIZE * units[:, :2]) ** 2
        self.covariance += step * (self.velocity_variance + step * variance / 2)
        self.velocity_variance += step * variance

    def compute_log_likelihoods(
        self, measurements: FloatArray, noise: NoiseModel, coordinates: slice
    ) -> FloatArray:
        """Return the (tracks, measurements) log density of two of the coordinates."""
        variances = self.state_variance + noise.compute_measurement_variances(self.state)
        columns = (array.T[coordinates] for array in (self.state, variances, measurements))
        distances = sum(
            (measured - predicted[:, None]) ** 2 / variance[:, None]
            for predicted, variance, measured in zip(*columns, strict=True)
        )
        normalizers = np.log(2 * np.pi * np.sqrt(variances[:, coordinates].prod(axis=1)))
        exponent = _DEGREES_OF_FREEDOM / 2 + 1
        return -exponent * np.log1p(distances / _DEGREES_OF_FREEDOM) - normalizers[:, None]

    def update(self, rows: IndexArray, measurements: FloatArray, noise: NoiseModel) -> None:
        """Correct the filters in `rows` with their `measurements`, and adapt `noise`."""
        state, covariance = self.state[rows], self.covariance[rows]
        residuals = measurements - state
        variances = self.state_variance[rows] + noise.compute_measurement_variances(state)
        innovations = residuals / np.sqrt(variances)
        is_first = np.isnan(self.innovation[rows])  # It measures the velocity, however large.
        variances *= np.where(is_first, 1, np.maximum(1, np.abs(innovations) / _MAX_INNOVATION))
        gains = self.state_variance[rows] / variances
        self.state[rows] += gains * residuals
        self.velocity[rows] += covariance / variances * residuals
        self.velocity_variance[rows] -= covariance**2 / variances
        self.covariance[rows] *= 1 - gains
        self.state_variance[rows] *= 1 - gains
        noise.update(innovations, self.innovation[rows])
        self.innovation[rows] = innovations


def _get_units(states: FloatArray) -> FloatArray:
    """Return the scale of each coordinate's noise: the box size for x and y, and otherwise 1."""
    return np.exp(states[:, 2:].mean(axis=1, keepdims=True) * [1, 1, 0, 0])
