"""Who expected to vote for Dole over Clinton in 1996? MLE, MAP and NUTS for one logistic model.

Data: 944 respondents to the 1996 American National Election Studies (electionstudies.org),
public domain, as shipped with statsmodels.
"""

from pathlib import Path

import numpy as np
import pymc as pm
import statsmodels.api as sm

import pointfit as pf

survey = sm.datasets.anes96.load_pandas().data
terms = {"selfLR": "conservatism", "age": "age", "educ": "education", "income": "income"}
X = sm.add_constant(survey[list(terms)].rename(columns=terms))

with pm.Model(coords={"term": X.columns}) as model:
    beta = pm.Normal("beta", 0, [5, 1, 1, 1, 1], dims="term")
    pm.Bernoulli("vote", logit_p=pm.Data("X", X) @ beta, observed=survey["vote"])

mle = pf.fit(model, flat=True)  # the priors are dropped
print(mle, end="\n\n")

mode = pf.fit(model)  # the priors are used
print(mode, end="\n\n")

comparison = pf.compare_posterior(mode, draws=500, progressbar=False)
print(comparison, end="\n\n")

figure = pf.plot_approximation(mode, comparison)
path = Path(__file__).parent / "output" / "quickstart.png"
path.parent.mkdir(exist_ok=True)
figure.savefig(path)
print(f"Saved {path}")

reference = sm.Logit(survey["vote"], X).fit(disp=False)
np.testing.assert_allclose(mle.estimate["beta"], reference.params, rtol=1e-5)
np.testing.assert_allclose(mle.se["beta"], reference.bse, rtol=1e-5)
assert "fails" not in set(comparison.table["verdict"])
