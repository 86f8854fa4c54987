"""The plots, checked by the numbers that their lines are drawn at."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from report_cases import ODD_LABELS, case, regression_data
from scipy import stats

import pointfit as pf


def lines(ax, label):
    return [line.get_xydata().T for line in ax.lines if line.get_label() == label]


def segments(figure):
    """The forest's intervals, from the top down."""
    found = [line.get_xydata() for line in figure.axes[1].lines if len(line.get_xdata()) == 2]
    found = [ends for ends in found if np.isfinite(ends).all()]
    return np.array([ends[:, 0] for ends in sorted(found, key=lambda ends: -ends[0, 1])])


def ols():
    X, y = regression_data()
    return sm.OLS(y, X).fit()


def posterior():
    rng = np.random.default_rng(0)
    draws = {"beta": rng.normal(size=(2, 5000, 3)), "sigma": rng.gamma(2, size=(2, 5000))}
    return az.from_dict(
        {"posterior": draws}, dims={"beta": ["term"]}, coords={"term": ["one", "age", "dose"]}
    )


def test_forest_draws_exact_intervals_beside_the_posterior():
    figure = pf.plot_forest({"MLE": case("mle")[1], "NUTS": posterior()}, "beta", ci_prob=0.9)
    half = stats.norm.ppf(0.95) * ols().bse * (37 / 40) ** 0.5
    expected = np.transpose([ols().params - half, ols().params + half])
    np.testing.assert_allclose(segments(figure)[::2], expected, 1e-5)
    np.testing.assert_allclose(segments(figure)[1::2], [stats.norm.interval(0.9)] * 3, atol=0.07)
    assert [text.get_text() for text in figure.legends[0].texts] == ["MLE", "NUTS"]


def test_forest_takes_fits_of_different_models_and_marks_infinite_ends():
    _, fit = case("infinite")
    figure = pf.plot_forest({"profile": pf.profile(fit, "b"), "other": case("modes")[1]})
    assert [text.get_text() for text in figure.axes[0].texts] == ["b", "m"]
    assert len(segments(figure)) == 2
    assert ">" in [line.get_marker() for line in figure.axes[1].lines]


def test_forest_of_one_value_and_of_one_posterior():
    assert len(segments(pf.plot_forest(case("modes")[1]))) == 1
    assert len(segments(pf.plot_forest(posterior()))) == 4


def test_the_laplace_curve_of_a_scale_is_log_normal():
    figure = pf.plot_approximation(case("mle")[1], posterior(), ["beta[age]", "sigma"])
    assert [ax.get_title() for ax in figure.axes] == ["beta[age]", "sigma"]
    x, density = lines(figure.axes[1], "Laplace, at the MLE")[0]
    expected = stats.lognorm.pdf(x, 80**-0.5, scale=(ols().ssr / 40) ** 0.5)
    np.testing.assert_allclose(density, expected, 1e-4)
    x, density = figure.axes[0].lines[0].get_xydata().T
    np.testing.assert_allclose(density, stats.norm.pdf(x), atol=0.03)


def test_profile_curve_and_quadratic_of_a_poisson_rate():
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("rate"), observed=[1, 3])
        (ax,) = pf.plot_profile(pf.profile(pf.fit())).axes
    rate, drop = lines(ax, "profile")[0]
    np.testing.assert_allclose(drop, 2 * (rate - 2) - 4 * np.log(rate / 2), atol=1e-6)
    rate, drop = lines(ax, "quadratic")[0]
    np.testing.assert_allclose(drop, (rate - 2) ** 2 / 2, atol=1e-5)


def test_contours_of_a_normal_mean_are_circles():
    with pm.Model():
        pm.Normal("y", pm.Flat("m", shape=2), 1, observed=[1.0, 2.0])
        (ax,) = pf.plot_contour(pf.fit(), "m[0]", "m[1]", [0.9]).axes
    for label in ("profile", "quadratic"):
        ((x, y),) = lines(ax, label)
        np.testing.assert_allclose((x - 1) ** 2 + (y - 2) ** 2, stats.chi2.ppf(0.9, 2), 1e-4)


def test_bootstrap_plot_marks_its_interval_and_counts_what_it_cannot_draw():
    refits = pf.bootstrap(case("mle")[1], 199)
    (ax,) = pf.plot_bootstrap(refits, "sigma").axes
    ends = [x[0] for x, _ in lines(ax, "95% interval")]
    np.testing.assert_allclose(ends, np.sort(refits.draws["sigma"])[[4, 194]])
    figure = pf.plot_bootstrap(pf.bootstrap(case("boundary")[1], 10, "parametric"))
    assert figure.axes[0].get_xlabel() == "no Wald error"
    figure = pf.plot_bootstrap(pf.bootstrap(case("infinite")[1], 10), "b")
    assert "10 of 10 not finite" in figure.axes[0].get_title()


def test_path_follows_the_ridge_formula():
    X, y = regression_data()
    with pm.Model():
        pm.Normal("y", X @ pm.Normal("b", 0, pm.Data("scale", 1.0), shape=3), 1, observed=y)
        fits = {scale: pf.fit(data={"scale": scale}) for scale in (1.0, 0.01, 0.1)}
    (ax,) = pf.plot_path(fits).axes
    ridge = [np.linalg.solve(X.T @ X + np.eye(3) / s**2, X.T @ y) for s in (0.01, 0.1, 1.0)]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[1:]], np.array(ridge).T, 1e-6)


def test_dollar_signs_in_labels_are_not_typeset():
    _, fit = case("labels")
    label = f"l'été <i>[{ODD_LABELS[3]}, 2024-02-28]"  # Matplotlib raises if it parses this
    for figure in (
        pf.plot_forest({"$_$": fit}),
        pf.plot_approximation(fit, pf.to_arviz(fit, draws=100), label),
        pf.plot_profile(pf.profile(fit, label)),
        pf.plot_contour(fit, label, "$cost_$[True]", [0.5]),
        pf.plot_bootstrap(pf.bootstrap(fit, 10, "parametric"), label),
        pf.plot_path({1: fit, 2: fit}, xlabel="$_$"),
    ):
        figure.draw_without_rendering()
        assert any(r"\$\nope_{\$" in str(text.get_text()) for text in figure.findobj(_is_text))


def _is_text(artist):
    return hasattr(artist, "get_text")


def test_wrong_arguments_are_refused():
    _, fit = case("mle")
    for draw, message in [
        (lambda: pf.plot_forest(fit, "gamma"), "nothing to draw for gamma"),
        (lambda: pf.plot_forest([fit]), "not a list"),
        (lambda: pf.plot_profile(fit), r"result of pf\.profile"),
        (lambda: pf.plot_path({"wide": fit}), "by number"),
        (lambda: pf.plot_approximation(fit, posterior(), ["mu", "beta"]), "43 panels"),
        (lambda: pf.plot_approximation(case("modes")[1], posterior()), "no draws of `m`"),
    ]:
        with pytest.raises(pf.ModelError, match=message):
            draw()
