"""The array routines, against dense algebra and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

from pointfit.numerics import special as ours
from pointfit.numerics.cholesky import Pattern
from pointfit.numerics.piecewise import Corners, maximise_piecewise


def links(kind, rng):
    rows = np.arange(900)
    return {
        "diagonal": (rows % 400, rows % 400),
        "small": (rows % 20, rng.integers(20, size=900)),
        "chain": (rows[:-1], rows[1:]),
        "crossed": (rows % 300, 300 + rng.integers(40, size=900)),
        "lattice": (np.tile(rows[:-30], 2), np.concatenate([rows[1:-29], rows[30:]])),
    }[kind]


@pytest.mark.parametrize("kind", ["diagonal", "small", "chain", "crossed", "lattice"])
def test_sparse_factor_equals_dense(kind, rng):
    a, b = links(kind, rng)
    size = max(a.max(), b.max()) + 1
    design = np.eye(size)[a] * rng.normal(size=(len(a), 1)) + np.eye(size)[b]
    matrix = design.T @ design + np.eye(size)
    pattern, values = Pattern.of(sparse.csr_array(matrix))
    factor, inverse = pattern.factor(values), np.linalg.inv(matrix)
    assert factor.logdet == pytest.approx(np.linalg.slogdet(matrix)[1])
    assert_allclose(factor.inverse, inverse[pattern.rows, pattern.cols], atol=1e-12)
    assert_allclose(factor.solve(np.eye(size)[:, :3]), inverse[:, :3], atol=1e-12)
    root = factor.draw(np.eye(size))
    assert_allclose(root @ root.T, inverse, atol=1e-12)
    values[pattern.diagonal] *= 0 if kind == "diagonal" else 0.01
    assert pattern.factor(values) is None


@pytest.mark.parametrize("order", [1, 2])
def test_polygamma(order):
    x = np.geomspace(1e-8, 1e8, 500)
    assert_allclose(ours.polygamma(order, x), special.polygamma(order, x), rtol=1e-13)


@pytest.mark.parametrize("a", [0.5, 999.0, 1001.0, 1e7, 1e15])
def test_polygamma_gap_is_a_finite_sum_for_whole_shifts(a):
    terms = a + np.arange(7)
    sums = [np.log(terms), 1 / terms, -1 / terms**2, 2 / terms**3]
    for order, parts in zip((-1, 0, 1, 2), sums, strict=True):
        assert ours.polygamma_gap(order, a, 7.0) == pytest.approx(parts.sum(), rel=1e-11, abs=0)


def test_piecewise_program_equals_a_linear_program(rng):
    slope, height, gradient = rng.normal(size=(40, 3)), rng.uniform(1, 2, 40), rng.normal(size=3)
    step, rest = maximise_piecewise(
        gradient, np.zeros((3, 3)), Corners(height, slope, np.zeros(40, bool))
    )
    assert_allclose(step, optimize.linprog(-gradient, -slope, height, bounds=(None, None)).x)
    assert np.sum(rest > 1) == 3
