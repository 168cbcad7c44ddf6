"""NUTS over the rate that several decay curves share, with their linear weights collapsed."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxblr as blr
from jaxblr.numpyro import CollapsedLinear

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=".", type=Path, help="for the picture")
parser.add_argument("--small", action="store_true", help="a quick, rough run")
options = parser.parse_args()

CURVES, DRAWS = 4, 500 if options.small else 2_000
rng, t = np.random.default_rng(0), np.linspace(0, 5, 20)
offsets, amplitudes = np.arange(CURVES)[:, None], rng.uniform(2, 5, (CURVES, 1))
y = offsets + amplitudes * np.exp(-0.8 * t) + 0.2 * rng.normal(size=(CURVES, len(t)))
observed = np.arange(len(t)) < np.array([[20], [20], [12], [5]])  # two curves stop early


def design(rate):
    return blr.features.with_intercept(jnp.exp(-rate * t))


def likelihood(rate, sigma):
    return CollapsedLinear(design(rate), blr.Prior(0.0, 5.0), sigma, mask=observed)


def model():
    rate = numpyro.sample("rate", dist.LogNormal(0, 1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("curve", CURVES):
        numpyro.sample("y", likelihood(rate, sigma), obs=y)


@jax.jit
def infer(key):
    mcmc = MCMC(NUTS(model), num_warmup=DRAWS // 2, num_samples=DRAWS, progress_bar=False)
    mcmc.run(key)
    return mcmc.get_samples()


@jax.jit
@jax.vmap
def recover(key, draw):
    """An exact draw of the weights for each draw of the rest, and the curves that they make."""
    w = likelihood(**draw).sample_weights(key, y)
    return w, w @ design(draw["rate"]).T


draws = infer(jax.random.key(0))
w, curves = recover(jax.random.split(jax.random.key(1), DRAWS), draws)
for name, truth in ("rate", 0.8), ("sigma", 0.2):
    print(f"{name} {draws[name].mean():.3f} ± {draws[name].std():.3f}, truly {truth}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for curve, live, lower, upper in zip(y, observed, *np.quantile(curves, [0.025, 0.975], axis=0)):
    left.plot(t[live], curve[live], ".")
    left.fill_between(t, lower, upper, alpha=0.3)
left.set(title="Data, and each curve's 95% interval", xlabel="t", ylabel="y")
right.hist(draws["rate"], 30)
right.axvline(0.8, color="black", linestyle=":", label="truth")
right.set(title="Posterior of the shared rate", xlabel="rate", ylabel="draws")
right.legend()

options.folder.mkdir(parents=True, exist_ok=True)
figure.savefig(options.folder / "nuts.png")
print(f"wrote {options.folder / 'nuts.png'}\n")
