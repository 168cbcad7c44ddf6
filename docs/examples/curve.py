"""A polynomial through a noisy cosine, with the uncertainty of the curve and of new points.

python curve.py [folder for the picture]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxblr as blr

rng = np.random.default_rng(0)
x = rng.uniform(-5, 5, (100, 1))
y = np.cos(x) + rng.normal(size=x.shape)
post = blr.fit(blr.features.polynomial(x, 6), y, blr.Prior(), sigma_y=1.0)

grid = np.linspace(-5, 5, 300)
pred = blr.predict(post, blr.features.polynomial(grid, 6))
mean, std, latent = pred.mean[:, 0], pred.std[:, 0], pred.latent_std[:, 0]
print(f"degree 6: log evidence {post.log_evidence:.1f}")
inside = np.mean(abs(np.cos(grid) - mean) < 2 * latent)
print(f"  cos(x) is inside the 2 SD band on {inside:.0%} of [-5, 5]")

figure, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
for width, alpha, label in [
    (2 * std, 0.12, "new observation, 2 SD"),
    (2 * latent, 0.25, "function, 2 SD"),
    (latent, 0.45, "function, 1 SD"),
]:
    ax.fill_between(grid, mean - width, mean + width, color="C0", alpha=alpha, lw=0, label=label)
ax.plot(grid, mean, label="posterior mean")
ax.plot(grid, np.cos(grid), "--", label="cos(x)")
ax.plot(x, y, "k.", label="data")
ax.set(xlabel="x", ylabel="y")
figure.legend(loc="outside upper center", ncols=3)

path = Path(*sys.argv[1:], "curve.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path)
print(f"wrote {path}\n")
