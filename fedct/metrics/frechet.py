"""The Fréchet distance between Gaussians fitted to two sets of feature vectors."""

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


class Moments:
    """A running mean and covariance by Welford's method, so that no vector is kept."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, features: Vector) -> None:
        if not self.count:
            self.mean, self._scatter = np.zeros(len(features)), np.zeros((len(features), len(features)))
        self.count += 1
        step = features - self.mean
        self.mean += step / self.count
        self._scatter += np.outer(step, features - self.mean)

    def root(self) -> NDArray[np.float64]:
        """A matrix R with R Rᵀ equal to the sample covariance, also where that is singular."""
        if self.count < 2:
            raise ValueError(f"A covariance needs two vectors, found {self.count}.")
        variances, axes = np.linalg.eigh(self._scatter / (self.count - 1))
        return axes * np.sqrt(variances.clip(0))


def frechet_distance(a: Moments, b: Moments) -> float:
    """Squared, as FID is: |mean_a - mean_b|² + tr(A + B - 2 (AB)^½)."""
    root_a, root_b = a.root(), b.root()
    # The singular values of this product are the eigenvalues of (AB)^½, and are never complex.
    shared = np.linalg.norm(root_a.T @ root_b, "nuc")
    spread = np.square(root_a).sum() + np.square(root_b).sum() - 2 * shared
    return max(0.0, float(np.square(a.mean - b.mean).sum() + spread))
