"""Time `screen` against projecting out the covariates by hand.

python -m benchmarks.model.screen [--rounds N]
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxblr as blr

from ..timing import first_call, main, race, row

N, D, M = 1000, 10, 20_000


def t_statistics(xp, products, squares, residuals):
    """The weights and standard errors, from the projected candidates' sums."""
    weight = products / squares[:, None]
    rss = (residuals**2).sum(0) - weight * products
    return weight, xp.sqrt(rss / (len(residuals) - D - 1) / squares[:, None])


def one_product(xp, X, Y, C):
    """One product and the columns' sums of squares. It is wrong where those cancel."""
    C, Q = C.astype(X.dtype, copy=False), xp.linalg.qr(X)[0]
    residuals = Y - Q @ (Q.T @ Y)
    sums = xp.hstack([Q, residuals]).T @ C
    squares = xp.einsum("nm,nm->m", C, C) - xp.einsum("dm,dm->m", sums[:D], sums[:D])
    return t_statistics(xp, sums[D:].T, squares, residuals)


def residualising(xp, X, Y, C):
    C, Q = C.astype(X.dtype, copy=False), xp.linalg.qr(X)[0]
    residuals, C = Y - Q @ (Q.T @ Y), C - Q @ (Q.T @ C)
    return t_statistics(xp, (residuals.T @ C).T, xp.einsum("nm,nm->m", C, C), residuals)


def data(dtype, m, k):
    """Candidates like genotypes, in the layout that NumPy gives them."""
    rng, real = np.random.default_rng(0), "float32" if dtype == "float32" else "float64"
    X = np.c_[np.ones(N), rng.normal(size=(N, D - 1))]
    C = rng.integers(0, 3, (N, m), np.int8).astype(dtype)
    Y = X @ rng.normal(size=(D, k)) + 0.2 * C[:, :k] + rng.normal(size=(N, k))
    return X.astype(real), Y.astype(real), C


def case(rounds, dtype, m=M, k=1, note="", target=0, change=lambda C: C, sigma=1.0, cancels=False):
    """An eager call with NumPy's arrays. JAX's baseline gets arrays that are already its own."""
    X, Y, C = data(dtype, m, k)
    C, prior = change(C), blr.Prior(0.0, np.inf)
    screen = partial(blr.screen, candidate_scale=np.inf, noise_dof=0.0)

    def call():
        found = screen(X, Y, C, prior, sigma)
        return found.mean, found.scale

    ours, on_device = first_call(call), jax.device_put((X, Y, C))
    baselines = {}
    for method in [residualising] if cancels else [one_product, residualising]:
        name, jitted = method.__name__.replace("_", " "), jax.jit(partial(method, jnp))
        baselines[f"{name}, NumPy"] = partial(method, np, X, Y, C)
        baselines[f"{name}, JAX"] = lambda f=jitted: jax.block_until_ready(f(*on_device))
    for baseline in baselines.values():
        np.testing.assert_allclose(ours.call(), baseline(), atol=1e-4)

    ms = race({"ours": ours.call, **baselines}, rounds)
    best, work = min(baselines, key=ms.get), f"screen, {N:,} × {D} × {m:,}, {dtype}{note}"
    return row(work, ms["ours"], best, ms[best], target) | {"compile s": f"{ours.seconds:.2f}"}


def rows(rounds):
    yield case(rounds, "float64", target=1.5)
    yield case(rounds, "float64", note=", Fortran order", target=1.5, change=np.asfortranarray)
    yield case(rounds, "float32")
    yield case(rounds, "int8")
    yield case(rounds, "float64", note=", offset by 1e6", change=lambda C: C + 1e6, cancels=True)
    yield case(rounds, "float64", k=100, note=", 100 outputs", target=1)
    yield case(rounds, "float64", k=100, note=", 100 noises", sigma=np.linspace(1, 2, 100))
    yield case(rounds, "float64", m=10 * M, target=1.5)


if __name__ == "__main__":
    main(rows)
