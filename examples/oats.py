"""A split-plot experiment, from the data frame to Tukey's contrasts.

Yates's (1935) oats: three varieties on the plots of six blocks, and four doses of nitrogen on the
subplots. The yields are as printed by R's `MASS::oats`.
"""

import bambi
import numpy as np
import pandas as pd

import pointfit as pf

YIELDS = """117 114 161 141 105 140 118 156 111 130 157 174 70 108 126 149 96 124 121 144
61 91 97 100 60 102 89 96 89 129 132 124 68 64 112 86 64 103 132 133 70 89 104 117 74 89 81 122
80 82 94 126 63 70 109 99 62 90 100 116 89 82 86 104 97 99 119 121 53 74 118 113"""
LEVELS = {
    "block": list("ABCDEF"),
    "variety": ["Golden Rain", "Marvellous", "Victory"],
    "nitrogen": ["0.0", "0.2", "0.4", "0.6"],
}
oats = pd.MultiIndex.from_product(LEVELS.values(), names=LEVELS).to_frame(index=False)
oats["grain"] = np.array(YIELDS.split(), float)

model = bambi.Model("grain ~ variety*nitrogen + (1|block/variety)", oats)
fit = pf.fit(model, reml=True)
tests = pf.anova(fit)
pairs = pf.marginal_means(fit, "variety", contrast="pairwise")
print(fit, tests, pf.marginal_means(fit, "variety"), pairs, sep="\n\n")

# Varieties are compared between plots, and doses within them, as in the classical analysis.
assert np.allclose(tests["df_denominator"], [10, 45, 45], atol=1e-3)
assert round(tests.loc["variety", "p"], 3) == 0.272
assert list(pairs["p"].round(3)) == [0.742, 0.610, 0.246]
