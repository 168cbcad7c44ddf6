"""Time learning against scikit-learn, and the evidence's gradient against the textbook's.

python -m benchmarks.learning.learn [--rounds N]
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import ARDRegression, BayesianRidge

import jaxblr as blr

from .. import baselines
from ..model.fit import SCALE, SIGMA, Case, data
from ..timing import compiled, contest, first_call, main, row

# A loop's time is in proportion to its length, so scikit-learn's is timed on this many data sets.
SAMPLE = 200


def each_its_own(shape, mode, dtype, target, rounds, shared=0):
    """Each column gets so many times the first one added, which makes ARD's scales interact."""
    X, y, _ = data(Case(shape), dtype)
    X = X + shared * X[..., :1]
    ours = compiled(jax.vmap(lambda X, y: blr.learn(X, y, scale_mode=mode)), X, y)
    model = {"shared": BayesianRidge, "ard": ARDRegression}[mode]
    sample = list(zip(np.array(X[:SAMPLE]), np.array(y[:SAMPLE])))
    loop = lambda: [model(fit_intercept=False).fit(*pair).coef_ for pair in sample]
    blr.check(learned := ours.call())
    # scikit-learn gives the fit at the maximum, and stops early, at its default tolerance.
    top = jax.vmap(blr.fit)(X, y, learned.prior, learned.sigma_y)
    gap = abs(top.mean[:SAMPLE] - np.array(loop())).max(1)
    assert np.median(gap) < 1e-3, gap
    work = f"learn, {mode}, {Case(shape)}, {dtype}{', collinear' if shared else ''}"
    return contest(work, ours, f"{model.__name__} loop", loop, target, rounds, len(X) / SAMPLE)


def one_large(n, d, target, rounds):
    X, y = (np.array(a[0]) for a in data(Case((1, n, d)), "float64")[:2])
    ours = first_call(lambda: blr.learn(X, y))
    theirs = lambda: BayesianRidge(fit_intercept=False).fit(X, y)
    peer = theirs()
    evidence = blr.log_evidence(X, y, blr.Prior(0.0, peer.lambda_**-0.5), peer.alpha_**-0.5)
    assert -1e-6 < ours.call().log_evidence - evidence < 0.5
    work = f"learn, {n:,} × {d:,} from NumPy, float64"
    return contest(work, ours, "BayesianRidge", theirs, target, min(rounds, 3))


def gradient(shape, dtype, rounds):
    X, y, _ = data(Case(shape), dtype)
    logs = jnp.log(jnp.tile(jnp.array([SCALE, SIGMA], dtype), (len(X), 1)))

    def ours(logs, X, y):
        return blr.log_evidence(X, y, blr.Prior(0.0, jnp.exp(logs[0])), jnp.exp(logs[1]))

    def textbook(logs, X, y):
        return baselines.textbook_evidence(X, y, *jnp.exp(logs))

    def in_pieces(*args):
        # One vmap over all deadlocks jax 0.10 on a CPU. These pieces are too small for that.
        return jax.lax.map(lambda a: jax.value_and_grad(textbook)(*a), args, batch_size=2500)

    a = compiled(jax.vmap(jax.value_and_grad(ours)), logs, X, y)
    theirs = in_pieces if jax.__version_info__ < (0, 11) else jax.vmap(jax.value_and_grad(textbook))
    b = compiled(theirs, logs, X, y)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.05), a.call(), b.call())
    work = f"evidence and gradient, {Case(shape)}, {dtype}"
    return contest(work, a, "textbook", b.call, 4, rounds)


def first_gradient(work, read, **options):
    X, y = (a[0] for a in data(Case((1, 50, 4)), "float64")[:2])
    seconds = compiled(jax.grad(lambda X: read(blr.learn(X, y, **options))), X).seconds
    verdict = f"2 s {'met' if seconds < 2 else 'MISSED'}"
    return row(f"first grad of {work}", 1e3 * seconds) | {"target": verdict}


def rows(rounds):
    mean = lambda learned: learned.posterior.mean.sum()
    yield first_gradient("the evidence", lambda learned: learned.log_evidence)
    yield first_gradient("the mean", mean)
    yield first_gradient("the mean, not integrated", mean, integrate=False)
    yield first_gradient("the mean, ARD", mean, scale_mode="ard")
    for dtype in "float32", "float64":
        yield each_its_own((20_000, 32, 4), "shared", dtype, 1500, rounds)
    yield each_its_own((20_000, 32, 8), "ard", "float64", 150, min(rounds, 3))
    yield each_its_own((400, 32, 8), "ard", "float64", 1, min(rounds, 3), shared=3)
    yield one_large(1_000_000, 32, 8, rounds)
    yield one_large(20_000, 512, 1, rounds)
    yield one_large(100, 5_000, 1, rounds)
    for dtype in "float32", "float64":
        yield gradient((100_000, 32, 4), dtype, rounds)


if __name__ == "__main__":
    main(rows)
