"""No answer is silently wrong, and intervals have their stated coverage."""

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr

from . import awkward, exact, survey


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "kind, route",
    [
        ((2, "float32", "unknown"), awkward.by_fit),
        ((5, "float64", "known"), awkward.by_fit),
        ((10, "float32", "known"), awkward.by_summaries),
        ((5, "float64", "unknown"), awkward.by_summaries),
        ((5, "float32", "unknown"), awkward.by_updates),
    ],
)
def test_every_result_is_right_or_flagged(kind, route):
    verdicts, _ = awkward.survey(kind, 100, [route])
    ours, solved = verdicts[route.__name__], verdicts["Householder QR"] == "right"
    assert "wrong" not in ours and "wrong" in verdicts["textbook"]
    assert (ours[solved] == "flagged").sum() <= 1


@pytest.mark.parametrize("name", survey.FAMILIES)
def test_a_slice_of_the_survey(name):
    i = list(survey.FAMILIES).index(name)
    kind = (2, 5, 20)[i % 3], ("float32", "float64")[i % 2], ("known", "unknown")[i // 2 % 2]
    found = survey.verdicts(name, kind, range(60))
    assert "wrong" not in found and (found == "right").mean() > 0.6


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("name", "kind", "seed", "verdict"),
    [
        ("from_cov", (3, "float32", "known"), 3032572, "right"),  # exactly singular
        ("from_precision", (2, "float64", "known"), 5025057, "flagged"),  # 1e12 SDs off its prior
        ("drift", (20, "float64", "unknown"), 24, "flagged"),  # a step of 1e20 SDs
    ],
)
def test_the_hardest_problems_of_the_survey(name, kind, seed, verdict):
    assert list(survey.verdicts(name, kind, [seed])) == [verdict]


@pytest.mark.parametrize("seed", range(1, 6))
def test_the_two_oracles_agree(seed):
    X, y, weights, mean, scale, sigma, dof = problem = awkward.problem(
        seed, 3, "float64", "unknown"
    )
    with mpmath.workdps(200):
        expected = exact.fit(X, y, mean, scale, sigma, dof, weights)
    found = awkward.truth(*problem)
    assert_allclose(float(found.log_evidence), float(expected.log_evidence), 1e-12)
    assert_allclose(found.mean, expected.mean.astype(float), 1e-12)
    assert_allclose(found.scale**2, expected.scale_matrix.diagonal().astype(float), 1e-12)


@pytest.mark.parametrize("dof", [None, 3.0])
def test_intervals_cover_draws_from_the_model(dof):
    rng, count, levels = np.random.default_rng(0), 20_000, [0.5, 0.9, 0.99]
    spread = np.sqrt(dof / rng.chisquare(dof, (count, 1))) if dof else 1
    X, w = rng.normal(size=(count, 5, 3)), 1 + 2 * spread * rng.normal(size=(count, 3))
    y = (X * w[:, None]).sum(-1) + 0.5 * spread * rng.normal(size=(count, 5))

    def covered(X, y, w):
        post = blr.fit(X[1:], y[1:], blr.Prior(1.0, 2.0), 0.5, noise_dof=dof)
        pred = blr.predict(post, X[:1])

        def at(level):
            ends = post.interval(level), pred.interval(level), pred.interval(level, latent=True)
            return [(a[0] < v) & (v < b[0]) for (a, b), v in zip(ends, (w[0], y[0], X[0] @ w))]

        return jax.vmap(at)(np.array(levels))

    shares = np.mean(jax.jit(jax.vmap(covered))(X, y, w), axis=1)
    error = np.sqrt(np.multiply(levels, np.subtract(1, levels)) / count)
    assert (abs(shares - levels) < 4 * error).all(), shares
    print(dof, shares)
