"""Maximum likelihood and MAP for any PyMC model, with standard errors that can be trusted."""

from importlib.metadata import version

import pointfit.report.display  # noqa: F401  registers how results print
from pointfit.errors import Finding, FitError, ModelError
from pointfit.fit import fit
from pointfit.inference.anova import anova
from pointfit.inference.bootstrap import Bootstrap, bootstrap
from pointfit.inference.covariance import Covariance, covariance
from pointfit.inference.derived import derive
from pointfit.inference.hypotheses import TestResult, lr_test, score_test, wald_test
from pointfit.inference.likelihood import Likelihood, likelihood
from pointfit.inference.marginal import marginal_effects, marginal_means
from pointfit.inference.posterior import PosteriorComparison, compare_posterior
from pointfit.inference.prediction import predict
from pointfit.inference.profile import Profile, profile
from pointfit.inference.residuals import influence, residuals, simulate
from pointfit.inference.selection import Evidence, compare, log_evidence
from pointfit.inference.specification import information_test
from pointfit.report.comparisons import plot_forest, plot_path
from pointfit.report.export import to_arviz
from pointfit.report.plots import plot_approximation, plot_bootstrap, plot_contour, plot_profile
from pointfit.report.posterior_sample import sample_posterior
from pointfit.report.regression_table import table
from pointfit.report.residual_plots import plot_residuals
from pointfit.report.storage import load, save
from pointfit.report.summary import summary
from pointfit.result import Fit, Mode

__version__ = version("pointfit")

__all__ = [
    "Bootstrap",
    "Covariance",
    "Evidence",
    "Finding",
    "Fit",
    "FitError",
    "Likelihood",
    "Mode",
    "ModelError",
    "PosteriorComparison",
    "Profile",
    "TestResult",
    "anova",
    "bootstrap",
    "compare",
    "compare_posterior",
    "covariance",
    "derive",
    "fit",
    "influence",
    "information_test",
    "likelihood",
    "load",
    "log_evidence",
    "lr_test",
    "marginal_effects",
    "marginal_means",
    "plot_approximation",
    "plot_bootstrap",
    "plot_contour",
    "plot_forest",
    "plot_path",
    "plot_profile",
    "plot_residuals",
    "predict",
    "profile",
    "residuals",
    "sample_posterior",
    "save",
    "score_test",
    "simulate",
    "summary",
    "table",
    "to_arviz",
    "wald_test",
]
