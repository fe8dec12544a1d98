import numpy as np
import pytest
from scipy.linalg import sqrtm

from fedct.metrics.frechet import Moments, frechet_distance


def distance(*sets):
    moments = Moments(), Moments()
    for own, vectors in zip(moments, sets, strict=True):
        for vector in vectors:
            own.add(vector)
    return frechet_distance(*moments)


def test_it_equals_the_formula_with_scipys_matrix_root():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 60, 8)) @ rng.normal(size=(2, 8, 8))
    a, b = np.cov(x.T), np.cov(y.T)
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert distance(x, y) == pytest.approx(expected)


def test_it_holds_with_fewer_vectors_than_features():
    x = np.random.default_rng(0).normal(1000, 1, size=(5, 40))
    assert distance(x, x[::-1]) == pytest.approx(0, abs=1e-9)
    assert distance(x + 2, x) == pytest.approx(4 * 40)
    assert distance(3 * x - 2 * x.mean(0), x) == pytest.approx(4 * x.var(0, ddof=1).sum())
