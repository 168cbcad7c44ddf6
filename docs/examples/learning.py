"""Learning from the evidence, on the diabetes data of Efron and others, from scikit-learn.

python learning.py [folder for the picture]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_diabetes

import jaxblr as blr
import jaxblr.plot

diabetes = load_diabetes()
noise = np.random.default_rng(0).normal(size=(len(diabetes.data), 3)) * diabetes.data.std()
X, y = blr.features.with_intercept(np.hstack([diabetes.data, noise])), diabetes.target
names = [*diabetes.feature_names, "noise 1", "noise 2", "noise 3"]
relative = np.array([np.inf] + [1.0] * len(names))  # the intercept is flat
summary = blr.summarize(X, y)
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")

# One scale for all weights.
learned = blr.learn(X, y, blr.Prior(0.0, relative))
print(f"learned scale {learned.prior.scale[1]:.1f} and sigma_y {learned.sigma_y:.2f}")


# The same, by a plain optax loop.
def evidence(logs):
    scale, sigma_y = jnp.exp(logs)
    return blr.log_evidence(X, y, blr.Prior(0.0, jnp.where(relative == 1, scale, np.inf)), sigma_y)


@jax.jit
def step(logs, state):
    updates, state = optimizer.update(-jax.grad(evidence)(logs), state)
    return optax.apply_updates(logs, updates), state


optimizer, path = optax.adam(0.1), [jnp.log(jnp.array([40.0, 70.0]))]
state = optimizer.init(path[0])
for _ in range(300):
    logs, state = step(path[-1], state)
    path.append(logs)
path = np.exp(path)
print(f"   Adam scale {path[-1, 0]:.1f} and sigma_y {path[-1, 1]:.2f}")

grid = np.stack(np.meshgrid(np.geomspace(30, 3000, 40), np.geomspace(42, 75, 40)), axis=-1)
surface = jax.lax.map(evidence, np.log(grid).reshape(-1, 2)).reshape(40, 40) - learned.log_evidence
left.clabel(left.contour(*grid.T.mT, surface, [-60, -30, -10, -3, -1], colors="0.5"))
left.plot(*path.T, label="Adam")
left.plot(learned.prior.scale[1], learned.sigma_y, "r*", markersize=14, label="learn")
left.set(xscale="log", xlabel="prior scale", ylabel="sigma_y", title="Log evidence below its top")
left.legend()

# A scale for each weight.
ard = blr.learn_from_summary(summary, blr.Prior(0.0, relative), scale_mode="ard")
dropped = [name for name, scale in zip(names, ard.prior.scale[1:]) if scale == 0]
print(f"ARD drops {', '.join(dropped)}")
blr.plot.coefficients(ard.posterior, ["intercept", *names], ax=middle).set(
    title="Weights under ARD"
)

# The degree of a polynomial. Pinning the higher powers to 0 keeps one shape for vmap.
x = np.linspace(-1.5, 1.5, 60)
cubic = 1 - 2 * x + x**3 + np.random.default_rng(1).normal(0, 0.3, 60)
powers = blr.features.polynomial(x, 8)
by_degree = jax.vmap(lambda used: blr.learn(powers, cubic, blr.Prior(0.0, used)))(np.tri(9))
degree = int(by_degree.log_evidence.argmax())
print(f"the evidence picks degree {degree} for a noisy cubic")
right.plot(by_degree.log_evidence, "o-")
right.set(xlabel="degree", ylabel="log evidence", title="Polynomials through a noisy cubic")

picture = Path(*sys.argv[1:], "learning.png")
picture.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(picture)
print(f"wrote {picture}\n")
