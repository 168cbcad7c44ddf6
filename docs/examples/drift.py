"""Track a slope that drifts and then jumps, by discounting a summary at each step."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxblr as blr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=".", type=Path, help="for the picture")
parser.add_argument("--small", action="store_true", help="a quick, rough run")
options = parser.parse_args()

STEPS, SIGMA = 1_000 if options.small else 3_000, 0.5
rng, time = np.random.default_rng(0), np.linspace(0, 1, STEPS)
slope = np.sin(2 * np.pi * time) + 2 * (time > 0.7)
X = blr.features.with_intercept(rng.normal(size=STEPS))
y = 1 + slope * X[:, 1] + SIGMA * rng.normal(size=STEPS)


@jax.jit
def track(X, y, factor):
    def step(summary, row):
        summary = blr.merge(blr.discount(summary, factor), blr.summarize(*row))
        return summary, blr.condition(summary, blr.Prior(0.0, 2.0), SIGMA)

    return jax.lax.scan(step, blr.summarize(X[:0], y[:0]), (X[:, None], y[:, None]))[1]


figure, ax = plt.subplots(figsize=(10, 4), layout="constrained")
errors = {}
for factor in 1.0, 0.97:
    posts = track(X, y, factor)
    blr.check(posts)
    errors[factor] = np.sqrt(np.mean((posts.mean[:, 1] - slope) ** 2))
    print(f"factor {factor}: the slope's RMSE is {errors[factor]:.2f}")
    lower, upper = posts.interval(0.95)
    ax.plot(posts.mean[:, 1], label=f"factor {factor}, with its 95% interval")
    ax.fill_between(range(STEPS), lower[:, 1], upper[:, 1], alpha=0.3)
ax.plot(slope, "k:", label="truth")
ax.set(title="Forgetting", xlabel="step", ylabel="slope", ylim=(-1.5, 2.5))
ax.legend()

options.folder.mkdir(parents=True, exist_ok=True)
figure.savefig(options.folder / "drift.png")
print(f"wrote {options.folder / 'drift.png'}\n")
