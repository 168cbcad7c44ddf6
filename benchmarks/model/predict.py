"""Time batched predictions, and one small eager fit with its predictions.

python -m benchmarks.model.predict [--rounds N]
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import jaxblr as blr

from .. import baselines, reference
from ..timing import compiled, contest, first_call, main
from . import fit
from .fit import SCALE, SIGMA, Case, data


def batched(dtype, rounds):
    case = Case((100_000, 32, 4))
    args = fit.arguments(*data(case, dtype)[:2])
    post, (mean, L, _) = jax.jit(fit.ours)(*args), jax.jit(baselines.textbook)(*args)

    def predict(post, X):
        pred = blr.predict(post, X)
        return pred.mean, pred.std, pred.status

    def textbook(mean, L, X):
        V = solve_triangular(L, X.T, lower=True)
        return X @ mean, jnp.sqrt((V * V).sum(0) + SIGMA**2)

    ours = compiled(jax.vmap(predict), post, args[0])
    theirs = compiled(jax.vmap(textbook), mean, L, args[0]).call
    np.testing.assert_allclose(ours.call()[:2], theirs(), atol=1e-3)
    return contest(f"predict, {case}, {dtype}", ours, "textbook", theirs, 3, rounds)


def eager(rounds, calls=200):
    X, y = (np.array(a[0]) for a in data(Case((1, 100, 7)), "float64")[:2])
    prior = blr.Prior(0.0, SCALE)

    def once():
        pred = blr.predict(blr.fit(X, y, prior, SIGMA), X)
        return np.asarray(pred.mean), np.asarray(pred.std)

    def with_numpy():
        post = reference.fit(X, y, 0, SCALE, SIGMA)
        return X @ post.mean, np.sqrt((X @ post.scale_matrix * X).sum(1) + SIGMA**2)

    ours = first_call(lambda: [once() for _ in range(calls)][-1])
    theirs = lambda: [with_numpy() for _ in range(calls)][-1]
    np.testing.assert_allclose(ours.call(), theirs())
    work = f"{calls} eager fits and predictions, 100 × 7, float64"
    return contest(work, ours, "NumPy reference", theirs, 0.5, rounds)


def rows(rounds):
    yield batched("float32", rounds)
    yield batched("float64", rounds)
    yield eager(rounds)


if __name__ == "__main__":
    main(rows)
