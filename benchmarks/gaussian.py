"""Gaussian processes, fields and large mixed models beside specialists.

`python benchmarks/gaussian.py [NAME ...] [--scale 10]`. Our times are first fits, from the declared
model to its table, by Laplace's method as the peers use it. No peer gives all the errors.
"""

import argparse
import warnings

import gpboost
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import statsmodels.api as sm
from scipy import sparse, special, stats
from sklearn import gaussian_process as sk
from statsmodels.multivariate.factor import Factor
from timing import header, peak_megabytes, row, timed

import pointfit as pf


def smooth(rng, size):
    inputs = rng.uniform(0, 6, (size, 2))
    kernel = pm.HalfFlat("eta") ** 2 * pm.gp.cov.Matern32(2, pm.HalfFlat("ell"))
    return inputs, 2 * np.cos(inputs[:, 0]) * np.sin(0.8 * inputs[:, 1]), kernel


def process(rng, size):
    inputs, signal, kernel = smooth(rng, size)
    y = rng.normal(signal, 0.5)
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", inputs, y, pm.HalfFlat("noise"))
    kernel = sk.kernels.ConstantKernel() * sk.kernels.Matern() + sk.kernels.WhiteKernel()
    peer = sk.GaussianProcessRegressor(kernel, alpha=1e-6)
    return None, "scikit-learn", lambda: peer.fit(inputs, y).log_marginal_likelihood_value_


def classifier(rng, size):
    inputs, signal, kernel = smooth(rng, size)
    y = rng.random(size) < special.expit(signal)
    pm.Bernoulli("y", logit_p=pm.gp.Latent(cov_func=kernel).prior("f", inputs), observed=y)
    kernel = sk.kernels.ConstantKernel() * sk.kernels.Matern()
    peer = sk.GaussianProcessClassifier(kernel + sk.kernels.WhiteKernel(1e-6, "fixed"))
    return ["f_rotated_"], "scikit-learn", lambda: peer.fit(inputs, y).log_marginal_likelihood()


def basis(rng, size):
    x = rng.uniform(0, 6, (size, 1))
    kernel = pm.HalfFlat("eta") ** 2 * pm.gp.cov.Matern32(1, pm.HalfFlat("ell"))
    f = pm.gp.HSGP(m=[60], c=1.5, cov_func=kernel).prior("f", x)
    pm.Poisson("y", pt.exp(f), observed=rng.poisson(np.exp(np.cos(2 * x[:, 0]))))
    return ["f_hsgp_coeffs"], None, None


def field(rng, size):
    side = round(size**0.5)
    line = sparse.eye_array(side, k=1) + sparse.eye_array(side, k=-1)
    across, down = np.indices((side, side)).reshape(2, -1)
    level = 1 + np.sin(across / 4) * np.cos(down / 5) + rng.normal(0, 0.1, side**2)
    u = pm.ICAR("u", W=sparse.kronsum(line, line).astype("int8").toarray())
    pm.Poisson(
        "y", pt.exp(pm.Flat("a") + pm.HalfFlat("s") * u), observed=rng.poisson(np.exp(level))
    )
    return ["u"], None, None


def walk(rng, size):
    y = rng.normal(rng.normal(0, 0.2, size).cumsum())
    level = pt.cumsum(pm.HalfFlat("s") * pm.Normal("z", shape=size - 1))
    pm.Normal("y", pt.concatenate([[0.0], level]), pm.HalfFlat("noise"), observed=y)
    peer = sm.tsa.UnobservedComponents(y, "llevel")
    peer.ssm.initialize_known(np.zeros(1), np.zeros((1, 1)))
    peer.loglikelihood_burn = 0
    return ["z"], "statsmodels", lambda: peer.fit(disp=0, cov_type="approx").llf


def factors(rng, size):
    y = rng.normal(size=(size, 2)) @ rng.normal(size=(2, 15)) + rng.normal(size=(size, 15))
    rows, cols = np.tril_indices(15, 0, 2)
    loadings = pt.zeros((15, 2))[rows, cols].set(pm.Flat("w", shape=29, initval=np.full(29, 0.3)))
    cov = loadings @ loadings.T + pt.diag(pm.HalfFlat("psi", shape=15) ** 2)
    pm.MvNormal("y", pm.Flat("mu", shape=15), cov, observed=y)

    def peer():
        found = Factor(y, 2, method="ml").fit()
        cov = found.loadings @ found.loadings.T + np.diag(found.uniqueness)
        return stats.multivariate_normal(y.mean(0), cov * np.outer(*[y.std(0)] * 2)).logpdf(y).sum()

    return None, "statsmodels", peer


def correlated(rng, size):
    lags = np.abs(np.subtract.outer(np.arange(10), np.arange(10)))
    y = rng.normal(rng.multivariate_normal(np.zeros(10), 0.7**lags, size // 10), 0.5)
    cov = pm.HalfFlat("s") ** 2 * pm.Uniform("rho", 0, 1) ** lags
    u = pm.MvNormal("u", np.zeros(10), cov, shape=y.shape)
    pm.Normal("y", pm.Flat("a") + u, pm.HalfFlat("noise"), observed=y)
    return ["u"], None, None


def intercepts(rng, size, levels=(40,), width=4):
    X = np.column_stack([np.ones(size), rng.normal(size=(size, width - 1))])
    groups = np.column_stack([rng.integers(size // rows, size=size) for rows in levels])
    truth, eta = X[:, :4] @ [0.2, 0.5, -0.3, 0.1], X @ pm.Flat("beta", shape=width)
    for k, group in enumerate(groups.T):
        truth += rng.normal(0, 0.8 / (1 + k), group.max() + 1)[group]
        eta += pm.Normal(f"u{k}", 0, pm.HalfFlat(f"s{k}"), shape=int(group.max()) + 1)[group]
    y = 1 * (rng.random(size) < special.expit(truth))
    pm.Bernoulli("y", logit_p=eta, observed=y)

    def peer():
        model = gpboost.GPModel(group_data=groups, likelihood="bernoulli_logit")
        model.fit(y=y, X=X)
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    return [f"u{k}" for k in range(len(levels))], "GPBoost", peer


def crossed(rng, size):
    return intercepts(rng, size, (40, 100))


def covariates(rng, size):
    return intercepts(rng, size, width=30)


CASES = {
    process: ("Marginal Gaussian process", 2000),
    classifier: ("Gaussian process classifier", 1500),
    basis: ("Poisson HSGP, 60 functions", 5000),
    field: ("Poisson ICAR", 900),
    walk: ("Local level by `cumsum`", 20_000),
    factors: ("Factor analysis, 15 x 2", 2000),
    correlated: ("AR(1) effects by `MvNormal`", 180),
    intercepts: ("Logistic, one factor", 1_000_000),
    covariates: ("Logistic, one factor, 30 columns", 200_000),
    crossed: ("Logistic, two crossed factors", 200_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--scale", type=float, default=1, help="times the usual number of rows")
    given = parser.parse_args()
    header("Model", "Rows", "pointfit, s", "Peak, MB", "Peer", "Peer, s", "Ratio", "Loglik gap")
    for make, (title, size) in CASES.items():
        if given.names and make.__name__ not in given.names:
            continue
        size = round(size * given.scale)
        with pm.Model() as model:
            names, peer_name, peer = make(np.random.default_rng(size), size)

        def ours(model=model, names=names):
            fit = pf.fit(model, integrate=names, quadrature=1, progressbar=False)
            pf.summary(fit)
            return fit.loglik

        loglik, seconds = timed(ours)
        with warnings.catch_warnings(action="ignore"):
            expected, theirs = timed(peer) if peer else (None, None)
        beside = [peer_name, theirs, theirs / seconds, loglik - expected] if peer else [""] * 4
        row(title, f"{size:,}", seconds, peak_megabytes(ours), *beside)


if __name__ == "__main__":
    main()
