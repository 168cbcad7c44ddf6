"""Trend and season of the weekly Mauna Loa CO₂ record from statsmodels, as an additive model.

python co2.py [folder for the picture]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.linalg import block_diag
from statsmodels.datasets import co2

import jaxblr as blr

record = co2.load_pandas().data.co2.dropna()
years = ((record.index - record.index[0]).days + record.index[0].day_of_year).to_numpy() / 365.25

# The trend is a P-spline, which also carries the level. The season is six harmonics, of which the
# higher ones have narrower priors.
splines = blr.features.bspline(years, np.linspace(0, 44, 45))
waves = lambda years: blr.features.fourier(years, 1.0, 6)
X, size = np.hstack([splines, waves(years)]), splines.shape[1]
precision = block_diag(blr.features.difference_penalty(size), np.diag(np.arange(2, 14) // 2) ** 4)
blocks = np.repeat([0, 1], [size, 12])

learned = blr.learn(X, record, blr.Prior.from_precision(0.0, precision), blocks=blocks)
post = learned.posterior
lower, upper = blr.predict(post, X).interval()
inside = (lower < record.to_numpy()) & (record.to_numpy() < upper)
print(f"noise {learned.sigma_y:.2f} ppm; {inside.mean():.1%} of weeks are in their 95% intervals")

# A part of the model is the prediction with the other part's columns set to 0.
months = np.linspace(0, 12, 100)
trend = blr.predict(post, X * (blocks == 0))
season = blr.predict(post, np.hstack([np.zeros((100, size)), waves(months / 12)]))

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
left.plot(record, ".", color="0.6", markersize=2)
for ax, x, part in (left, record.index, trend), (right, months, season):
    ax.plot(x, part.mean)
    ax.fill_between(x, *part.interval(latent=True), alpha=0.3)
left.set(title="Trend", ylabel="CO₂ (ppm)")
right.set(title="Season, with its 95% interval", xlabel="months since New Year")

picture = Path(*sys.argv[1:], "co2.png")
picture.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(picture)
print(f"wrote {picture}\n")
