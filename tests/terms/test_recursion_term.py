"""Recursions equal PyTensor's own scan in value, and its differences in their derivatives."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.mode import Mode
from scipy import linalg

from pointfit.algebra.native import schedule
from pointfit.model.evaluation import programs
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.terms.factory import TermFactory
from pointfit.terms.increments import Increments, by_step
from pointfit.terms.recursion import RecursionTerm

SIZE, STEPS = 5, 41
X = pt.vector("x", shape=(SIZE,))
POINT = np.array([0.3, -0.4, 0.5, 0.2, 0.6])
Y = np.random.default_rng(0).normal(size=(STEPS, 40))


def scan(step, sequences=None, initial=None, constants=None, **options):
    return pytensor.scan(step, sequences, initial, constants, return_updates=False, **options)


def term_of(graph):
    return TermFactory(Evaluator({X: POINT}, {}, [X]), {X: 0}, SIZE, {}).structured(graph)


def pytensors_own(graph):
    with pytensor.config.change_flags(cxx=""):
        return pytensor.function([X], graph.ravel(), mode=Mode("py", None))


def require_equal(term, theirs, rtol=1e-9):
    rng = np.random.default_rng(1)
    weights, direction, step = rng.uniform(0, 2, term.count), rng.normal(size=SIZE), 2e-3
    weights[1::7] = 0
    rows = np.array([theirs(POINT + k * step * direction) for k in (-2, -1, 0, 1, 2)])
    slopes = np.array([1, -8, 0, 8, -1]) @ rows / (12 * step)
    curvature = np.array([-1, 16, -30, 16, -1]) @ rows @ weights / (12 * step**2)
    assert_allclose(term.rows(POINT), rows[2], rtol, 1e-12)
    assert_allclose(term.jacobian(POINT) @ direction, slopes, 1e-5, 1e-6)
    value, gradient, hessian = term.evaluate(POINT, 2, weights)
    assert value == pytest.approx(weights @ rows[2], rtol)
    assert gradient @ direction == pytest.approx(weights @ slopes, 1e-5)
    assert direction @ hessian @ direction == pytest.approx(curvature, 1e-4)
    assert term.evaluate(POINT, 1, weights).gradient == pytest.approx(gradient, 1e-6)
    along = term.evaluate(POINT, 2, weights, direction[:, None])
    assert along.hessian[0, 0] == pytest.approx(curvature, 1e-4)
    some = rng.choice(term.count, 3)
    assert_allclose(term.take(some).rows(POINT), rows[2, some], rtol, 1e-12)


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    """So that every ring wraps round."""
    monkeypatch.setattr(schedule, "_BLOCK_STEPS", (4, 4))


UNARY = [pt.tanh, pt.sin, pt.sigmoid, pt.arctan, pt.erf, lambda a: pt.exp(-(a**2))]
UNARY += [
    lambda a: pt.softplus(a) / 2,
    lambda a: pt.log1p(a**2),
    lambda a: pt.gammaln(2 + a**2) / 9,
]
UNARY += [lambda a: pm.logcdf(pm.Normal.dist(), a) / 9, lambda a: pt.sqrt(1 + a**2) / 2]
BINARY = [pt.add, pt.sub, pt.mul, pt.logaddexp, lambda a, b: a / (2 + b**2)]


def random_recursion(rng):
    """Several taps, sequences and outputs, of a state that is a number, a vector or a batch."""
    width = rng.choice([0, 2, 7, 40])
    shape, data = ((width,), Y[:, :width]) if width else ((), Y[:, 0])
    lags = sorted(-rng.choice([1, 2, 3], rng.integers(1, 4), replace=False))

    def formula(leaves):
        parts = [leaves[k] for k in rng.permutation(len(leaves))]
        while len(parts) > 1:
            joined = BINARY[rng.integers(len(BINARY))](parts.pop(), parts.pop())
            parts.insert(0, UNARY[rng.integers(len(UNARY))](joined))
        return parts[0]

    def step(*given):
        *leaves, x = given
        first = formula([*leaves, x[0], x[1]])
        first = first + first[::-1] / 3 if width == 2 else first
        return first, formula([first, leaves[-1], x[2]]), formula([leaves[0], leaves[-1], x[3]])

    start = X[4] * data[: -lags[0]]
    outputs = scan(
        step,
        [{"input": pt.as_tensor(data), "taps": [-1, 0]}, X[1] * data],
        [
            {"initial": start, "taps": lags} if lags != [-1] else start[0],
            pt.ones(shape) * X[0],
            None,
        ],
        [X],
        go_backwards=rng.random() < 0.3,
    )
    rows = formula([outputs[0][2:], outputs[1][:-2], outputs[2][1:-1], X[3]])
    return [rows, rows[::-3], rows.T, rows[-1]][rng.integers(4)]


@pytest.mark.parametrize("seed", range(10))
def test_random_recursions(seed):
    graph = random_recursion(np.random.default_rng(seed))
    term = term_of(graph)
    assert isinstance(term, RecursionTerm)
    require_equal(term, pytensors_own(graph))


def matrix_filter():
    transition = pt.stack([X[:2], X[2:4]]) / 2

    def step(y, mean, covariance, transition):
        total = covariance + pt.eye(2)
        gain, error = pt.linalg.solve(total, covariance, assume_a="pos").T, y - mean
        solved = pt.linalg.cho_solve((pt.linalg.cholesky(total), True), error)
        row = pt.linalg.slogdet(total)[1] + error @ (pt.linalg.inv(total) @ error + solved)
        spread = transition @ (covariance - gain @ covariance) @ transition.T + pt.eye(2)
        return transition @ (mean + gain @ error), spread, row

    first = pt.linalg.solve_discrete_lyapunov(transition, pt.eye(2) * X[4])
    return scan(step, [pt.as_tensor(Y[:, :2])], [pt.zeros(2), first, None], [transition])[2]


def pivots():
    def step(y, last, x):
        matrix = pt.stack(
            [pt.stack([0, x[0], 1]), pt.stack([y, 1, x[1]]), pt.stack([3, x[2], 9 + y])]
        )
        return pt.tanh(pt.linalg.solve(matrix, last + 1) * pt.linalg.det(matrix) / 20)

    return scan(step, [pt.as_tensor(Y[:, 0])], [X[:3]], [X])


def looked_up():
    symbols, table = (Y[:, 0] > 0) + 1 * (Y[:, 1] > 0), pt.outer(X[:2], X[2:])

    def step(time, symbol, last, table, y):
        return pt.sin(last * table[:, symbol] + y[time - 1, :2] + table[0, -symbol])

    return scan(step, [pt.arange(STEPS), pt.as_tensor(symbols)], [X[:2]], [table, pt.as_tensor(Y)])


def chained():
    first = scan(lambda y, last: X[0] * last + y, [pt.as_tensor(Y[:, :SIZE]) @ X], [X[1]])
    second = scan(lambda v, last: pt.sin(last * X[2] + v), [first[::-1]], [X[3]])
    return first * second


def nested():
    def step(y, last, x):
        return scan(lambda u, x: u + pt.sin(x[:2] * u[::-1]) / 4, None, [last + y], [x], n_steps=3)[
            -1
        ]

    return scan(step, [pt.as_tensor(Y[:9, 0])], [X[2:4]], [X])


def from_a_long_mean_and_a_matrix_exponential():
    errors = Y[:, 0] - X[0]
    rate = pt.linalg.expm(pt.outer(X[1:3], X[3:]))[0, 1]
    return scan(lambda e, last: rate * last + e**2, [errors], [(errors**2).mean()])


def impossible_states():
    """A left-to-right chain, in which the last states start with a log probability of -inf."""
    allowed = np.where(np.eye(3) + np.eye(3, k=1), 0, -np.inf)
    forward = scan(
        lambda y, last, moves: pt.logsumexp(last[:, None] + moves, 0) - (y - X[:3]) ** 2,
        [pt.as_tensor(Y[:, 0])],
        [pt.as_tensor([0, -np.inf, -np.inf], dtype="float64")],
        [allowed + X[3] * np.eye(3)],
    )
    return pt.logsumexp(forward, 1)


def coupled_batch():
    return scan(
        lambda y, last: pt.sin(X[0] * pt.roll(last, 1) + X[1] * y), [pt.as_tensor(Y)], [X[2] * Y[0]]
    )


def mixed_state():
    return scan(
        lambda y, last: pt.tanh(Y[:6, :6] @ last / 4 + X[0] * y),
        [pt.as_tensor(Y[:, :6])],
        [X[1] * Y[0, :6]],
    )


def summed_over_a_batch():
    def step(y, levels, total, x):
        errors = y - levels * x[2]
        return (
            levels + x[0] * errors,
            total * x[3] + (errors**2).sum(),
            pt.log((x[1] * errors).sum() ** 2 + 9),
        )

    _, totals, logs = scan(step, [pt.as_tensor(Y)], [X[4] * Y[0], X[4], None], [X])
    return totals + logs


def from_large_systems():
    transition = Y[:5, :5] * X / 4
    steady = pt.linalg.solve_discrete_lyapunov(transition, pt.outer(X, X**2))
    other = pt.linalg.solve(9 * np.eye(12) + X[0] * Y[:12, :12], pt.exp(X[1] * Y[0, :12]))
    return scan(
        lambda y, last: pt.sin(last + y), [pt.as_tensor(Y[:5, 0])], [steady[1:3, 3] * other[4:6]]
    )


def gamma_functions():
    return scan(
        lambda y, last, x: pt.gammaln(x[0] + pt.tanh(last) / 9 + y),
        [pt.arange(-4.0, 4)],
        [X[1]],
        [X],
    )


GRAPHS = [summed_over_a_batch, from_large_systems, gamma_functions]
GRAPHS += [matrix_filter, pivots, looked_up, chained, nested, impossible_states, coupled_batch]
GRAPHS += [mixed_state, from_a_long_mean_and_a_matrix_exponential]


@pytest.mark.parametrize("build", GRAPHS)
def test_kinds_of_step(build):
    term = term_of(graph := build())
    assert isinstance(term, RecursionTerm)
    with np.errstate(all="ignore"):
        require_equal(term, pytensors_own(graph))


@pytest.mark.parametrize("stiffness", [1, 1e6])
def test_a_linear_system_of_differential_equations(stiffness):
    times = np.arange(1, 10) / 2

    def matrix(p):
        return [[-p[0], p[1]], [p[2], -stiffness * (1 + p[0])]]

    def slopes(y, t, p):
        return [row[0] * y[0] + row[1] * y[1] for row in matrix(p)]

    def exact(x):
        rates, vectors = linalg.eig(matrix(x))
        return (
            np.exp(np.outer(times, rates)) * linalg.solve(vectors, x[3:]) @ vectors.T
        ).real.ravel()

    solution = pm.ode.DifferentialEquation(slopes, times, n_states=2, n_theta=3)(X[3:], X[:3])
    require_equal(term_of(solution), exact, 1e-7)


def test_a_scan_with_no_rule_is_compiled_once(monkeypatch):
    compiled = []

    def interpreted(inputs, outputs, **options):
        compiled.append(outputs)
        with pytensor.config.change_flags(cxx=""):
            return pytensor.function(inputs, outputs, **options | {"mode": Mode("py", None)})

    monkeypatch.setattr(programs, "compile_graph", interpreted)
    graph = scan(lambda last: pt.linalg.expm(last / 9), None, [X[:4].reshape((2, 2))], n_steps=2)
    term = TermFactory(Evaluator({X: POINT}, {}, [X]), {X: 0}, SIZE, {}).term(graph)
    assert_allclose(term.rows(POINT)[:4], linalg.expm(POINT[:4].reshape(2, 2) / 9).ravel())
    assert np.isfinite(term.evaluate(POINT, 2).hessian).all() and len(compiled) == 1


def test_a_solution_that_blows_up_is_undefined():
    system = pm.ode.DifferentialEquation(lambda y, t, p: p * y**2, [1, 20], n_states=1, n_theta=1)
    assert np.isnan(term_of(system(X[:1], X[4:])).evaluate(POINT, 2).value)


def test_memory_does_not_grow_with_the_steps():
    def cells(steps):
        data = pt.as_tensor(np.resize(Y, (steps, 40)))
        term = term_of(scan(lambda y, last: X[0] * last + y, [data], [X[1] * Y[0]]).T)
        return term._schedule.plan(1).cells

    assert cells(500) == cells(50)


FORWARD = {
    "logarithms": (lambda w, a: pt.logsumexp(a[:, None] + w, 0), pt.logsumexp),
    "probabilities": (lambda w, a: a @ pt.exp(w), lambda a: pt.log(a.sum())),
    "a sum": (lambda w, a: a + w[0], lambda a: -a[0] / 2),
}


@pytest.mark.parametrize("kind", FORWARD)
def test_a_running_total_has_a_row_for_each_step(kind):
    step, total = FORWARD[kind]
    states = scan(step, [(Y[:, :4] * X[:4]).reshape((-1, 2, 2))], [pt.exp(X[3:])])
    term, shape = by_step(term_of(total(states[-1])), ())
    assert isinstance(term, Increments) and shape == (STEPS,)
    theirs = pytensors_own(states)
    last = pt.vector()
    totals = pytensor.function([last], total(last), mode=Mode("py", None))
    require_equal(term, lambda x: np.diff(list(map(totals, theirs(x).reshape(-1, 2))), prepend=0))


@pytest.mark.parametrize(
    ("decay", "total"), [(1, pt.log), (1, lambda a: a / X[1] + X[2]), (0.9, lambda a: a)]
)
def test_other_functions_of_the_last_state_stay_whole(decay, total):
    squares = scan(lambda y, last: decay * last + (y - X[0]) ** 2, [pt.as_tensor(Y[:, 0])], [X[4]])
    assert by_step(term_of(total(squares[-1])), ())[1] == ()


@pytest.mark.parametrize(
    ("shape", "update"),
    [
        ((2, 3), lambda q, s, a, r, p: q[s, a].set(q[s, a] + p * (r - q[s, a]))),
        ((2, 3), lambda q, s, a, r, p: q[s].inc(p * (r - q[s]))),
        ((2, 3), lambda q, s, a, r, p: (p * q)[:, a - 3].set(r)),
        ((2, 7), lambda q, s, a, r, p: q[s, 2 * a].inc(p * (r - q[1 - s, a]))),
    ],
)
def test_a_step_updates_the_element_that_the_data_choose(shape, update):
    rng = np.random.default_rng(0)
    data = [pt.constant(own) for own in (*rng.integers(0, [2, 3], (12, 2)).T, rng.random(12))]
    first = X[0] * rng.random(shape)
    tables = scan(lambda s, a, r, q, p: update(q, s, a, r, p), data, [first], [X[2]])
    require_equal(term_of(tables), pytensors_own(tables))
