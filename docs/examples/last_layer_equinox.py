"""An exact last layer on an Equinox network needs no adapter: `log_evidence`, then `fit`."""

import argparse
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from statsmodels.datasets import co2

import jaxblr as blr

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


class Network(eqx.Module):
    body: eqx.nn.MLP
    log_scale: jax.Array
    log_sigma: jax.Array

    def features(self, inputs):
        return blr.features.with_intercept(jax.vmap(self.body)(inputs))

    def regression(self, inputs, y):
        """The arguments of `fit` and `log_evidence`."""
        prior = blr.Prior(0.0, jnp.exp(self.log_scale))
        return self.features(inputs), y, prior, jnp.exp(self.log_sigma)


@eqx.filter_jit
def step(model, state, inputs, y):
    objective = lambda model: -blr.log_evidence(*model.regression(inputs, y)) / len(y)
    loss, gradient = eqx.filter_value_and_grad(objective)(model)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, updates), state, loss


body = eqx.nn.MLP(3, 32, 32, 1, jnp.tanh, jnp.tanh, key=jax.random.key(0))
model = Network(body, *jnp.log(jnp.array([1.0, 0.1])))
optimizer = optax.adam(1e-2)
state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []
for _ in range(100 if options.small else 1500):
    rows = rng.choice(train, 512, replace=False)
    model, state, loss = step(model, state, inputs[rows], y[rows])
    losses.append(float(loss))
print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}, noise {17 * jnp.exp(model.log_sigma):.2f} ppm")

post = blr.fit(*model.regression(inputs[train], y[train]))
pred = blr.predict(post, model.features(inputs))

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
figure.savefig(options.folder / "last_layer_equinox.png")
print(f"wrote {options.folder / 'last_layer_equinox.png'}\n")
