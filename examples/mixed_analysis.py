"""From raw data to a paper's table: how does a firm's investment follow its market value?

Data: 11 US firms from 1935 to 1954 (Grunfeld's thesis, recreated by Kleiber and Zeileis, 2008),
public domain, as shipped with statsmodels.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import statsmodels.api as sm

import pointfit as pf

panel = sm.datasets.grunfeld.load_pandas().data
logs = np.log(panel[["invest", "value", "capital"]])
X = sm.add_constant(logs[["value", "capital"]])
codes, firms = pd.factorize(panel["firm"])

with pm.Model(coords={"term": X.columns, "firm": firms}) as model:
    beta = pm.Normal("beta", 0, 5, dims="term")
    tau, sigma = pm.HalfNormal("tau", 1), pm.HalfNormal("sigma", 1)
    effect = pm.Normal("effect", 0, tau, dims="firm")
    mu = pm.Data("X", X) @ beta + effect[pm.Data("code", codes)]
    pm.Normal("log_invest", mu, sigma, observed=logs["invest"], shape=mu.shape)

# Maximum likelihood, with the firms' effects integrated out.
fit = pf.fit(model, flat=True, integrate=["effect"])
profile = pf.profile(fit, progressbar=False)
table = pf.summary(fit, profile)[["estimate", "se", "lower", "upper"]]
print(f"Log investment, with 95% profile intervals (n = {fit.nobs:g}, AIC {fit.aic:.1f})")
print(table.round(3), end="\n\n")

# Is investment proportional to value, as an elasticity of 1 would say?
proportional = pf.fit(model, flat=True, integrate=["effect"], fixed={"beta[value]": 1.0})
test = pf.lr_test(proportional, fit)
print(test, end="\n\n")

# A year's investment at value 500 and capital 100: for IBM, and for a firm not in the data.
row = {"X": [[1, np.log(500), np.log(100)]], "code": [firms.get_loc("IBM")]}
forecasts = pd.concat(
    pf.predict(fit, row, kind="observation", new_groups=unseen) for unseen in ([], ["effect"])
).set_axis(["IBM", "a new firm"])
print(np.exp(forecasts[["estimate", "lower", "upper"]]).round(1), end="\n\n")

# With only 11 firms, the normal approximation for their spread needs checking.
check = pf.compare_posterior(fit, chains=2, draws=500, progressbar=False)
print(check.verdict)

(output := Path(__file__).parent / "output").mkdir(exist_ok=True)
pf.plot_profile(profile).savefig(output / "mixed_profiles.png")
pf.plot_forest({"Wald": fit, "profile": profile, "MCMC": check}).savefig(output / "mixed.png")
pf.save(fit, output / "mixed.nc")

full = sm.MixedLM(logs["invest"], X, codes).fit(reml=False)
null = sm.MixedLM(logs["invest"] - X["value"], X.drop(columns="value"), codes).fit(reml=False)
np.testing.assert_allclose(fit.estimate["beta"], full.fe_params, atol=1e-3)
np.testing.assert_allclose(test.statistic, 2 * (full.llf - null.llf), atol=1e-3)
assert test.pvalue < 0.05 and table.loc["beta[value]", "upper"] < 1
assert forecasts.loc["a new firm", "se"] > forecasts.loc["IBM", "se"]
assert check.table.loc["tau", "verdict"] != "holds"
