"""A Flax network with an exact last layer, trained by the evidence on Mauna Loa's CO₂ record."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from statsmodels.datasets import co2

from jaxblr.flax import BayesianLastLayer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=".", type=Path, help="for the picture")
parser.add_argument("--small", action="store_true", help="a quick, rough run")
options = parser.parse_args()

table = co2.load_pandas().data.dropna()
year, ppm = np.asarray(table.index.year + table.index.day_of_year / 365.25), table.co2.to_numpy()
inputs = np.float32(np.c_[(year - 1980) / 12, np.sin(2 * np.pi * year), np.cos(2 * np.pi * year)])
y = np.float32((ppm - 340) / 17)
rng = np.random.default_rng(0)
test = (rng.random(len(y)) < 0.2) & (year < 1995)
train = np.flatnonzero(~test & (year < 1995))


class Network(nnx.Module):
    def __init__(self, width, rngs):
        first, second = nnx.Linear(3, width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.body = nnx.Sequential(first, nnx.tanh, second, nnx.tanh)
        self.head = BayesianLastLayer(width, sigma_y=0.1)


@nnx.jit
def step(model, optimizer, inputs, y):
    loss, gradient = nnx.value_and_grad(lambda m: m.head.loss(m.body(inputs), y))(model)
    optimizer.update(model, gradient)
    return loss


model = Network(32, nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
losses = []
for _ in range(100 if options.small else 1500):
    rows = rng.choice(train, 512, replace=False)
    losses.append(float(step(model, optimizer, inputs[rows], y[rows])))
print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}, noise {17 * model.head.sigma_y:.2f} ppm")

# One pass makes the posterior exact for the whole training set.
model.head.fit((model.body(inputs[rows]), y[rows]) for rows in np.array_split(train, 4))
pred = model.head(model.body(inputs))

lower, upper = (340 + 17 * np.asarray(end) for end in pred.interval(0.95))
mean = 340 + 17 * np.asarray(pred.mean)
rmse = np.sqrt(np.mean((mean - ppm)[test] ** 2))
inside = (lower < ppm) & (ppm < upper)
print(f"held-out weeks: RMSE {rmse:.2f} ppm, {inside[test].mean():.0%} inside the 95% interval")
# The features are taken as given, so the interval is too narrow where they were never trained.
print(f"from 1995 on: {inside[year >= 1995].mean():.0%} inside")

figure, ax = plt.subplots(figsize=(10, 4), layout="constrained")
ax.plot(year, ppm, "k.", markersize=2, label="weekly mean")
ax.plot(year, mean, label="prediction")
ax.fill_between(year, lower, upper, alpha=0.3, label="95% interval")
ax.axvline(1995, color="grey", linestyle=":", label="end of the training data")
ax.set(title="Mauna Loa", xlabel="year", ylabel="CO₂, ppm", xlim=(1985, 2002), ylim=(340, 380))
ax.legend()

options.folder.mkdir(parents=True, exist_ok=True)
figure.savefig(options.folder / "last_layer_flax.png")
print(f"wrote {options.folder / 'last_layer_flax.png'}\n")
