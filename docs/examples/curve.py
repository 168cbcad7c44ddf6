"""A polynomial through a noisy cosine, with the uncertainty of the curve and of new points.

python curve.py [folder for the picture]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxblr as blr
import jaxblr.plot

rng = np.random.default_rng(0)
x = rng.uniform(-5, 5, (100, 1))
y = np.cos(x) + rng.normal(size=x.shape)
powers = lambda x: blr.features.polynomial(x, 6)
post = blr.fit(powers(x), y, blr.Prior(), sigma_y=1.0)

grid = np.linspace(-5, 5, 300)
pred = blr.predict(post, powers(grid))
mean, std, latent = pred.mean[:, 0], pred.std[:, 0], pred.latent_std[:, 0]
print(f"degree 6: log evidence {post.log_evidence:.1f}")
inside = np.mean(abs(np.cos(grid) - mean) < 2 * latent)
print(f"  cos(x) is inside the 2 SD band on {inside:.0%} of [-5, 5]")

figure, ax = plt.subplots(figsize=(8, 5), layout="constrained")
blr.plot.fit(post, grid, powers, data=(x, y), level=0.9545, ax=ax)  # 2 SD
ax.fill_between(grid, mean - latent, mean + latent, color="C0", alpha=0.5, label="function, 1 SD")
ax.plot(grid, np.cos(grid), "--", label="cos(x)")
ax.set(xlabel="x", ylabel="y")
ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)

path = Path(*sys.argv[1:], "curve.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path)
print(f"wrote {path}\n")
