"""Random tensor programs: our rows and their slopes against PyTensor's own."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pointfit.estimation.posing import pose
from pointfit.graph.operations import INTERPRETED
from pointfit.objective.request import Request


def steps(a, shape, rng, other):
    """Ways to go on from the matrix `a`; `other(shape)` makes a new operand."""
    n, m = shape
    rows, columns = rng.integers(-n, n, n + 1), rng.integers(m, size=n + 1)
    return [
        lambda: a + other(shape),
        lambda: a * other((1, m)),
        lambda: other((n, 1)) - a / (2 + pt.sqr(other(shape))),
        lambda: pt.log(1 - pt.sigmoid(a)) + pt.log1p(pt.exp(a)) * 3,
        lambda: pt.log(pt.exp(a) + pt.exp(other(shape))),
        lambda: pt.gammaln(2 + pt.exp(a / 9)) - pt.gammaln(pt.exp(a / 9)),
        lambda: pt.log(pm.math.invprobit(pt.tanh(a))) + pt.erf(a),
        lambda: pt.switch(rng.random(shape) < 0.5, a, other(shape)),
        lambda: pt.maximum(a, other(shape)) + abs(a) * (a > 0.1) + pt.clip(a, -0.2, 0.3),
        lambda: a.T,
        lambda: a[::-1, : max(m - 1, 1)],
        lambda: a[rows],
        lambda: a[:, columns],
        lambda: a[rows, columns][:, None],
        lambda: a[np.arange(n) % 3 != 1],
        lambda: a.reshape((m, n)),
        lambda: pt.concatenate([a, other((2, m))]),
        lambda: pt.concatenate([pt.zeros((n, 1)), a], axis=1),
        lambda: pt.stack([a[0], other((1, m))[0]], axis=1),
        lambda: a[-1].set(other((1, m))[0]),
        lambda: a[rows].inc(other((n + 1, m))),
        lambda: a[np.unique(rows % n), 0].inc(other((1, 1))[0, 0]),
        lambda: pt.repeat(a, 2, axis=1),
        lambda: pt.tile(a, (2, 1)),
        lambda: pt.roll(a, 1, axis=0) + pt.tril(a),
        lambda: a.sum(0, keepdims=True) + a.mean(1, keepdims=True),
        lambda: a - a.mean(),
        lambda: a.max(1, keepdims=True) * pt.tanh(a).prod(0, keepdims=True),
        lambda: pt.cumsum(a, axis=int(rng.integers(2))) / n,
        lambda: pt.special.softmax(a, axis=int(rng.integers(2))),
        lambda: pt.logsumexp(a, axis=1, keepdims=True) - pt.special.log_softmax(a, axis=0),
        lambda: a @ other((m, 3)) / m,
        lambda: other((int(rng.choice([1, 6, 40])), n)) @ a / n,
        lambda: (other((7, n)) * a[:, 0]).sum(1)[:, None],
        lambda: pt.diag(a[0]),
        lambda: pt.linalg.cholesky(a.T @ a + np.eye(m)),
    ]


@pytest.mark.parametrize("seed", range(120))
def test_random_program(seed):
    rng = np.random.default_rng(seed)

    def other(shape):
        kind, name = rng.integers(4), f"v{len(model.named_vars)}"
        if kind < 2:
            values = rng.normal(size=shape) * (rng.random(shape) < 0.8)
            return pt.as_tensor(values) if kind else pm.Data(name, values, shape=shape)
        return (pm.Flat if kind == 2 else pm.HalfFlat)(name, shape=shape)

    with pm.Model() as model, pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        a = pm.Flat("first", shape=(int(rng.choice([1, 3, 6, 36])), int(rng.choice([1, 2, 5]))))
        for _ in range(4):
            shape = tuple(
                map(
                    int,
                    model.compile_fn(
                        *model.replace_rvs_by_values([a.shape]),
                        on_unused_input="ignore",
                        inputs=model.value_vars,
                    )(model.initial_point()),
                )
            )
            options = steps(pt.specify_shape(a, shape), shape, rng, other)
            a = options[rng.integers(len(options))]()
        pm.Potential("result", a)
        problem = pose(model, Request(), {})
        parameters, graph = problem.parameters, problem.graph.densities["result"]
        term, x = problem.term(graph), rng.uniform(-0.5, 0.5, parameters.size)
        weights, step = rng.normal(size=term.count), 1e-6 * rng.normal(size=len(x))
        inputs = list(parameters.offsets)
        function = pytensor.function(inputs, graph.ravel(), INTERPRETED, on_unused_input="ignore")

    def theirs(point):
        return function(*map(parameters.values(point).get, inputs))

    # Differences, because PyTensor's own gradient of a maximum counts tied elements twice.
    change = (theirs(x + step) - theirs(x - step)) / 2
    with np.errstate(all="ignore"):
        term.audit(x)
        assert_allclose(term.rows(x), theirs(x), rtol=1e-7, atol=1e-10)
        assert_allclose(term.jacobian(x) @ step, change, rtol=1e-5, atol=1e-12)
        assert_allclose(term.evaluate(x, 1, weights).gradient @ step, weights @ change, 1e-5, 1e-11)
