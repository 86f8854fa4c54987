"""Printed tables, fits side by side, and the panels of residuals."""

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm

import pointfit as pf

RNG = np.random.default_rng(0)
x = RNG.normal(size=400)
COUNTS = RNG.poisson(np.exp(5 + 0.002 * x))


def poisson(*slopes):
    with pm.Model():
        eta = pm.Flat("level") + sum(pm.Flat(name) * x for name in slopes)
        pm.Poisson("y", pm.math.exp(eta), observed=COUNTS)
        return pf.fit()


def test_digits_line_up_and_nothing_prints_as_nan_or_zero():
    with pm.Model():
        mu = pm.Flat("a") + pm.Flat("b") * x + pm.Flat("c") * x**2
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=1000 * x + RNG.normal(size=400))
        text = str(pf.fit())
    rows = text.split("\n\n")[1].splitlines()[1:]
    assert len({row.index(".") for row in rows}) == 1
    assert rows[1].endswith("<1e-300") and len(rows[3].split()) == 5
    assert "NaN" not in text and "of y given covariates\n" in text


def test_fits_stand_side_by_side():
    fits = {"null": poisson(), "50% & more": poisson("x_1|g")}
    peer = sm.GLM(COUNTS, sm.add_constant(x), sm.families.Poisson()).fit()
    table = pf.table(fits)
    assert table.loc["x_1|g"].tolist() == ["", f"{peer.params[1]:.3g} ({peer.bse[1]:#.3g})"]
    assert table.loc["AIC"].iloc[1] == f"{peer.aic:.1f}"
    ratio, (low, high) = np.exp(peer.params[0]), np.exp(peer.conf_int()[0])
    assert pf.table(fits, True).loc["level"].iloc[1] == f"{ratio:.0f} [{low:.0f}, {high:.0f}]"
    latex = table.iloc[:2].to_latex()
    assert r"50\% \& more" in latex and r"x\_1\textbar{}g" in latex
    with pytest.raises(pf.ModelError, match="none of the fits has"):
        pf.table(fits, var_names=["slope"])


def test_a_name_does_not_split_a_markdown_cell():
    pytest.importorskip("tabulate")
    assert r"| x\_1\|g " in pf.table({"fit": poisson("x_1|g")}).to_markdown()


def test_the_panels_show_the_residuals():
    fit = poisson("slope")
    normal, by_mean, *_ = pf.plot_residuals(fit, random_seed=1).axes
    values = pf.residuals(fit, random_seed=1)["y"].values
    np.testing.assert_allclose(normal.collections[0].get_offsets()[:, 1], np.sort(values))
    means = pf.predict(fit)["estimate"].to_numpy()[np.argsort(values)]
    np.testing.assert_allclose(by_mean.collections[0].get_offsets()[:, 0], means)
