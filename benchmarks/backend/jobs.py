"""Time the jobs by which a GPU is judged, each against the textbook. It runs on any device.

python -m benchmarks.backend.jobs [--rounds N]

`gpu_compile` counts the work of the same jobs without a card.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxblr as blr

from .. import baselines
from ..model import outputs, screen
from ..model.fit import SCALE, SIGMA, Case, data
from ..model.training import against, in_pieces
from ..timing import main


class Job(NamedTuple):
    name: str
    ours: Callable
    textbook: Callable
    data: Callable[[], tuple]  # the arguments of both, in float32


def _batch(shape):
    return lambda: data(Case(shape), "float32")[:2]


def _mapped(function, shape):
    on_cpu = in_pieces(function, shape[0], shape[2])
    return lambda *args: jax.lax.platform_dependent(*args, cpu=on_cpu, default=jax.vmap(function))


def fits(*shape: int) -> Job:
    """Each side returns its whole posterior. `model.fit` times these, and checks them."""
    ours = lambda X, y: blr.fit(X, y, blr.Prior(0.0, SCALE), SIGMA)
    textbook = partial(baselines.one_textbook, scale=SCALE, sigma=SIGMA)
    return Job(f"fit, {Case(shape)}", jax.vmap(ours), jax.vmap(textbook), _batch(shape))


def gradients(*shape: int) -> Job:
    ours = lambda X, y: blr.log_evidence(X, y, blr.Prior(0.0, SCALE), SIGMA)
    textbook = lambda X, y: baselines.textbook_evidence(X, y, SCALE, SIGMA)
    ours, textbook = (jax.grad(f, (0, 1)) for f in (ours, textbook))
    theirs = _mapped(textbook, shape)
    return Job(f"gradient, {Case(shape)}", jax.vmap(ours), theirs, _batch(shape))


def learning(*shape: int) -> Job:
    """jaxblr integrates over the two variances, where the textbook only maximises."""
    ours = lambda X, y: blr.learn(X, y).posterior.mean
    theirs = _mapped(baselines.textbook_learning, shape)
    return Job(f"learn, {Case(shape)}", jax.vmap(ours), theirs, _batch(shape))


def responses(n: int, d: int, k: int) -> Job:
    scale = jnp.full(d, SCALE, "float32")
    ours = lambda X, Y: outputs.ours(X, Y, blr.Prior(0.0, scale))[::2]
    textbook = lambda X, Y: outputs.textbook(jnp, X, Y, scale)[::2]

    def arguments():
        X, y, _ = data(Case((k, n, d), shared=True), "float32")
        return X, y.T

    return Job(f"{k:,} responses, {n:,} × {d}", ours, textbook, arguments)


def screening(m: int) -> Job:
    def ours(X, Y, C):
        flat = blr.Prior(0.0, jnp.inf)
        found = blr.screen(X, Y, C, flat, 1.0, candidate_scale=jnp.inf, noise_dof=0.0)
        return found.mean, found.scale

    def arguments():
        X, y, _ = data(Case((1, screen.N, screen.D)), "float32")
        return X[0], y.T, jax.random.normal(jax.random.key(1), (screen.N, m), "float32")

    name = f"screen, {m:,} candidates, {screen.N:,} × {screen.D}"
    return Job(name, ours, partial(screen.one_product, jnp), arguments)


def jobs() -> list[Job]:
    return [
        gradients(100_000, 32, 4),
        gradients(2_000, 256, 32),
        learning(100_000, 32, 4),
        learning(2_000, 256, 32),
        responses(600, 100, 100_000),
        screening(100_000),
    ]


def rows(rounds):
    for job in jobs():
        # A GPU rounds the float32 textbook's products to ten bits.
        yield against(job.name, job.ours, job.textbook, job.data(), 1, rounds, tolerance=5e-2)


if __name__ == "__main__":
    main(rows)
