"""A line through 11 points, and what a narrow prior does to it.

python line.py [folder for the picture]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxblr as blr
import jaxblr.plot

x = np.linspace(-1, 1, 11)[:, None]
X = blr.features.with_intercept(x)
noise = 0.05 * np.random.default_rng(0).normal(size=x.shape)

figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, intercept in zip(axes, (2, 100)):
    truth = intercept + 0.3 * x
    y = truth + noise
    post = blr.fit(X, y, blr.Prior(mean=0.0, scale=0.2), sigma_y=0.05)
    least_squares = np.linalg.lstsq(X, y)[0]

    print(f"true intercept {intercept}, slope 0.3")
    for name, mean, std, fitted in zip(("intercept", "slope"), post.mean, post.std, least_squares):
        print(f"  {name:9}  posterior {mean[0]:.3f} ± {std[0]:.3f}  least squares {fitted[0]:.3f}")
    print(f"  log evidence {post.log_evidence:.1f}")

    blr.plot.fit(post, x, blr.features.with_intercept, data=(x, y), label="posterior", ax=ax)
    ax.plot(x, X @ least_squares, "--", label="least squares")
    ax.plot(x, truth, ":", label="truth")
    ax.set(title=f"Intercept {intercept}, prior N(0, 0.2²)", xlabel="x", ylabel="y")
    ax.legend()

path = Path(*sys.argv[1:], "line.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path)
print(f"wrote {path}\n")
