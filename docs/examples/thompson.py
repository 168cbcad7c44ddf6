"""Thompson sampling as one scan: guess each digit, and be told only whether that was right."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import jaxblr as blr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=".", type=Path, help="for the picture")
parser.add_argument("--small", action="store_true", help="a quick, rough run")
options = parser.parse_args()

ARMS, STEPS = 10, 2_000 if options.small else 20_000
pixels, digits = load_digits(return_X_y=True)
contexts = blr.features.with_intercept(
    PCA(20, whiten=True, svd_solver="full").fit_transform(pixels)
)
order = np.random.default_rng(0).integers(len(digits), size=STEPS)


@jax.jit
def play(key, contexts, digits, explore):
    """The posterior of each arm's reward, the guesses, and the number of mistakes so far."""

    def step(arms, turn):
        key, x, digit = turn
        draws = jax.vmap(blr.sample)(jax.random.split(key, ARMS), arms)
        guess = jnp.argmax(jnp.where(explore, draws, arms.mean) @ x)
        pulled = blr.update(arms[guess], x[None], (guess == digit)[None])
        return jax.tree.map(lambda every, one: every.at[guess].set(one), arms, pulled), guess

    start = lambda _: blr.init(contexts.shape[1], blr.Prior(0.0, 0.1), sigma_y=0.25)
    turns = jax.random.split(key, len(digits)), contexts, digits
    arms, guesses = jax.lax.scan(step, jax.vmap(start)(jnp.arange(ARMS)), turns)
    return arms, guesses, jnp.cumsum(guesses != digits)


figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
regrets = {}
for name, explore in ("greedy", False), ("Thompson sampling", True):
    arms, guesses, regrets[name] = play(jax.random.key(0), contexts[order], digits[order], explore)
    blr.check(arms)
    print(f"{name}: {regrets[name][-1]:,} mistakes in {STEPS:,} turns")
    ax.plot(regrets[name], label=name)
ax.plot([0, STEPS], [0, 0.9 * STEPS], "k:", label="guessing at random")
ax.set(title="Handwritten digits as a 10-armed bandit", xlabel="turn", ylabel="regret (mistakes)")
ax.set_ylim(0, 1.3 * max(regret[-1] for regret in regrets.values()))
ax.legend(loc="lower right")

options.folder.mkdir(parents=True, exist_ok=True)
figure.savefig(options.folder / "thompson.png")
print(f"wrote {options.folder / 'thompson.png'}\n")
