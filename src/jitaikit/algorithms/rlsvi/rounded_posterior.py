"""A posterior with a rounded covariance, which reproduces the published BRLSVI curves."""

import numpy as np

from jitaikit.stats.regression import Posterior
from jitaikit.utils.arrays import Array


class RoundedPosterior:
    """The normal N(V moments, |V|), where V is the covariance of `posterior` rounded to `decimals`.

    Rounding can make V indefinite, so |V| has the absolute values of its eigenvalues. `moments`
    and the methods' arguments are shaped (coefficients, lanes).
    """

    def __init__(self, posterior: Posterior, moments: Array, decimals: int) -> None:
        self.covariance = posterior.compute_covariance().round(decimals)
        self.mean = np.einsum("ijl,jl->il", self.covariance, moments)
        eigenvalues, self.eigenvectors = np.linalg.eigh(self.covariance.transpose(2, 0, 1))
        self.principal_sds = np.sqrt(np.abs(eigenvalues))

    def draw(self, normals: Array) -> Array:
        """Draw one coefficient vector per lane from standard normal variates."""
        # Use the symmetric square root, which is unique although the eigenvectors are not.
        scaled = self._scale_in_eigenbasis(normals)
        return self.mean + np.einsum("lie,le->il", self.eigenvectors, scaled)

    def project(self, x: Array) -> Array:
        """Compute the mean and standard deviation of x'coefficients, shaped (2, lanes)."""
        sd = np.linalg.norm(self._scale_in_eigenbasis(x), axis=1)
        return np.stack([(x * self.mean).sum(axis=0), sd])

    def _scale_in_eigenbasis(self, x: Array) -> Array:
        return self.principal_sds * np.einsum("lie,il->le", self.eigenvectors, x)
