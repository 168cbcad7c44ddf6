"""Learn features, a prior and the noise across many sinusoids, then fit a new one to few points."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxblr as blr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=".", type=Path, help="for the picture")
parser.add_argument("--small", action="store_true", help="a quick, rough run")
options = parser.parse_args()

STEPS, TASKS, FEATURES, SIGMA = 600 if options.small else 1_500, 32, 8, 0.2
SEEN, HELD_OUT = 10, 10  # a task is fitted on up to SEEN rows, and scored on HELD_OUT others
rng = np.random.default_rng(0)


def tasks(count):
    """Noisy rows of sinusoids, each with its own amplitude and phase, and those two."""
    amplitude, phase = rng.uniform(0.5, 3, (count, 1)), rng.uniform(0, np.pi, (count, 1))
    x = rng.uniform(-5, 5, (count, SEEN + HELD_OUT))
    y = amplitude * np.sin(x + phase) + SIGMA * rng.normal(size=x.shape)
    return np.float32(x), np.float32(y), amplitude, phase


def features(params, x):
    hidden = jnp.tanh(x[:, None] * params["slope"] + params["bias"])
    return hidden @ params["mix"]


@jax.jit
def forecast(params, x, y, shots, x_new):
    """Fit one task to its first `shots` rows, and predict at `x_new`."""
    prior = blr.Prior.from_cov(params["mean"], params["root"] @ params["root"].T)
    X, mask = features(params, x[:SEEN]), jnp.arange(SEEN) < shots
    post = blr.fit(X, y[:SEEN], prior, jnp.exp(params["log_sigma"]), mask=mask)
    return blr.predict(post, features(params, x_new))


def held_out(params, x, y, shots):
    """The mean log density of one task's held-out rows, and their forecast."""
    pred = forecast(params, x, y, shots, x[SEEN:])
    return pred.log_prob(y[SEEN:]).mean(), pred


each_task = jax.jit(jax.vmap(held_out, (None, 0, 0, 0)))


@jax.jit
def step(params, state, x, y, shots):
    gradient = jax.grad(lambda params: -each_task(params, x, y, shots)[0].mean())(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state


untrained = {
    "slope": np.ones(24),
    "bias": np.linspace(-6, 6, 24),
    "mix": rng.normal(0, 0.2, (24, FEATURES)),
    "mean": np.zeros(FEATURES),
    "root": np.eye(FEATURES),
    "log_sigma": 0.0,
}
params = untrained = jax.tree.map(np.float32, untrained)
optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, STEPS))
state = optimizer.init(params)
for _ in range(STEPS):
    # Training on every number of points, 0 included, makes the bands right for each of them.
    params, state = step(params, state, *tasks(TASKS)[:2], rng.integers(0, SEEN + 1, TASKS))
sigma = np.exp(params["log_sigma"])
print(f"learned noise {sigma:.2f}, true noise {SIGMA}")

x, y, amplitude, phase = tasks(1_000)
grid = np.linspace(-5, 5, 200, dtype=np.float32)
figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
before, after, coverage = {}, {}, {}
for shots, ax in zip((0, 2, 5), axes):
    counts = np.full(len(x), shots)
    scores, preds = each_task(params, x, y, counts)
    blr.check(preds)
    lower, upper = map(np.asarray, preds.interval(0.95))
    before[shots], after[shots] = np.mean(each_task(untrained, x, y, counts)[0]), np.mean(scores)
    coverage[shots] = np.mean((lower < y[:, SEEN:]) & (y[:, SEEN:] < upper))
    print(
        f"new tasks, {shots} points: held-out log density {before[shots]:.2f} untrained and "
        f"{after[shots]:.2f} trained, {coverage[shots]:.0%} inside the 95% interval"
    )

    pred = forecast(params, x[0], y[0], shots, grid)
    ax.plot(grid, pred.mean, label="prediction")
    ax.fill_between(grid, *pred.interval(0.95), alpha=0.3, label="95% interval")
    ax.plot(grid, amplitude[0] * np.sin(grid + phase[0]), "k:", label="truth")
    ax.plot(x[0, :shots], y[0, :shots], "ko", label="points")
    ax.set(title=f"A new task after {shots} points", xlabel="x")
axes[0].set(ylabel="y")
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)

options.folder.mkdir(parents=True, exist_ok=True)
figure.savefig(options.folder / "meta_learning.png")
print(f"wrote {options.folder / 'meta_learning.png'}\n")
