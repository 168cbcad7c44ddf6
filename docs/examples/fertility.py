"""A fertility trend for each of 219 countries in one vmap, on raw calendar years, in float32.

The data are the World Bank's, as shipped with statsmodels.

python fertility.py [folder for the picture]
"""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import jaxblr as blr
import jaxblr.plot

table = fertility.load_pandas().data.set_index("Country Name").filter(regex=r"^\d{4}$")
years, rates = table.columns.astype(int).to_numpy(), table.to_numpy(np.float32)
X = blr.features.with_intercept(years)
SCALE, SIGMA = np.array([1000.0, 1.0]), 0.25  # the intercept is the rate in the year 0


def trend(y):
    return blr.fit(X, y, blr.Prior(0.0, SCALE), SIGMA, mask=~jax.numpy.isnan(y))


posts = jax.jit(jax.vmap(trend))(rates)
blr.check(posts)
mean, std = np.asarray(posts.mean), np.asarray(posts.std)


def reference(y):
    """The mean and SD in float64, by least squares with the prior as two more rows."""
    seen = ~np.isnan(y)
    inverse = np.linalg.pinv(np.vstack([np.asarray(X, float)[seen] / SIGMA, np.diag(1 / SCALE)]))
    return inverse[:, :-2] @ y[seen] / SIGMA, np.linalg.norm(inverse, axis=1)


exact_mean, exact_std = np.stack([reference(y) for y in rates], axis=1)
empty = np.isnan(rates).all(1)
print(f"{len(rates)} countries in {mean.dtype}; {empty.sum()} have no data and keep the prior")
print("  largest difference from the float64 reference:")
print(f"    mean {np.max(abs(mean - exact_mean) / exact_std):.1e} posterior SD")
print(f"    SD   {np.max(abs(std / exact_std - 1)):.1e} relative")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for country in "Niger", "Brazil", "Sweden", "Kosovo":
    i = table.index.get_loc(country)
    print(
        f"  {country:7} {10 * mean[i, 1]:+.2f} ± {10 * std[i, 1]:.2f} births per woman per decade"
    )
    blr.plot.fit(
        posts[i], years, blr.features.with_intercept, data=(years, rates[i]), label=country, ax=left
    )
left.set(xlabel="year", ylabel="births per woman", title="Linear trends with 95% bands")
right.hist(10 * mean[~empty, 1], bins=30)
right.set(xlabel="change per decade", ylabel="countries", title="All countries with data")

path = Path(*sys.argv[1:], "fertility.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path)
print(f"wrote {path}")
