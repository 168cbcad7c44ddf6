"""Shrinkage, and a forecast for a new firm, on Grunfeld's investment data from statsmodels.

python pooling.py [folder for the picture]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import grunfeld

import jaxblr as blr
import jaxblr.plot

table = grunfeld.load_pandas().data
table = table.assign(log_invest=np.log(table.invest))
# Ten firms are seen in only five years each. IBM is not seen at all.
seen = table[table.firm != "IBM"].groupby("firm").sample(5, random_state=0)
model = {"y": "log_invest", "x": "year", "by": "firm"}
groups = blr.fit_groups(seen, **model)
alone = blr.fit_groups(seen, **model, prior=blr.Prior(scale=np.inf))
print(groups)

held_out = table.drop(seen.index).query("firm != 'IBM'")
errors = {}
for name, fit in ("pooled", groups), ("alone", alone):
    errors[name] = np.sqrt(np.mean((fit.predict(held_out)["mean"] - held_out.log_invest) ** 2))
    print(f"{name:6} error on the other years: {errors[name]:.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
blr.plot.groups(groups, "year", ax=left)
slopes = alone.coefficients().query("term == 'year'")
left.plot(slopes["mean"], range(len(slopes)), "x", color="C3", label="fitted alone")
left.set(title="Yearly growth of investment", xlabel="change of log investment")
left.legend()

ibm = table[table.firm == "IBM"]
for name, fit in (
    ("unseen", groups),
    ("after 3 years", blr.fit_groups(table.loc[[*seen.index, *ibm.index[:3]]], **model)),
):
    forecast = fit.predict(ibm)
    right.plot(ibm.year, forecast["mean"], label=name)
    right.fill_between(ibm.year, forecast.lower, forecast.upper, alpha=0.2)
right.plot(ibm.year, ibm.log_invest, "k.", label="IBM")
right.set(
    title="A new firm, with 95% intervals", ylabel="log investment", xticks=range(1935, 1956, 5)
)
right.legend()

picture = Path(*sys.argv[1:], "pooling.png")
picture.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(picture)
print(f"wrote {picture}\n")
