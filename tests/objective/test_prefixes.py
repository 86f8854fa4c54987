"""A long series is searched on its first steps only if they resemble the rest."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pointfit as pf


def hidden_markov(y):
    with pm.Model():
        moves, means = pm.Dirichlet("moves", np.ones((3, 3))), pm.Flat("means", shape=3)
        density = pm.logp(pm.Normal.dist(means, 1), y[:, None])
        forward = pytensor.scan(
            lambda now, last, moves: now + pt.logsumexp(last[:, None] + moves, 0),
            [density[1:]],
            [density[0]],
            [pt.log(moves)],
            return_updates=False,
        )
        pm.Potential("y", pt.logsumexp(forward[-1]))
        return pf.fit(flat=True, initvals={"means": [-1, 0, 1]}, random_seed=0)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_regime_is_found_wherever_it_starts(rng, is_late):
    spells = rng.integers(3, size=5000)
    spells[: 4000 * is_late] %= 2
    fit = hidden_markov(rng.normal(np.array([0, 3, 8])[np.repeat(spells, 10)]))
    assert bool(fit.state.problem.objective.units.subsamples()) != is_late
    assert np.sort(fit.estimate["means"]) == pytest.approx([0, 3, 8], abs=0.1)
    assert fit.nobs == 50_000
