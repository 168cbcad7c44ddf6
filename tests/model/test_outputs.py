"""Many outputs that share one factor: each has the fit and the status that it has alone."""

import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import library

from ..problems import ordinary

OK, INVALID = blr.Status.OK, blr.Status.INVALID_INPUT
BAD = 1  # the output that the tests spoil


def others(a):
    return jnp.delete(a, BAD, -1)


def by_fit(X, Y, prior, sigma):
    return blr.fit(X, Y, prior, sigma, noise_dof=3.0)


def by_updates(X, Y, prior, sigma):
    post = blr.discount(by_fit(X[:20], Y[:20], prior, sigma), 0.9)
    return blr.update(post, X[20:], Y[20:])


def by_summaries(X, Y, prior, sigma):
    groups = blr.merge(blr.summarize_groups(X[:20], Y[:20], np.arange(20) % 2, 2), axis=0)
    merged = blr.merge(blr.discount(groups, 0.9), blr.summarize(X[20:], Y[20:]))
    return blr.condition(merged, prior, sigma, noise_dof=3.0)


@pytest.mark.parametrize("route", [by_fit, by_updates, by_summaries])
def test_a_bad_output_spoils_no_other(x64, route):
    (X, Y), mean = ordinary(24, 3, (3,)), np.arange(9.0).reshape(3, 3) / 9

    @jax.jit
    def answers(Y, mean):
        post = route(X, Y, blr.Prior.from_cov(mean, 4 * np.eye(3)), 0.5)
        pred, draws = blr.predict(post, X[:2]), blr.sample(jax.random.key(0), post, 2)
        values = post.mean, post.std, post.sigma_y, post.log_evidence_per_output
        return post, (*values, pred.mean, pred.std, draws)

    clean, expected = answers(Y, mean)
    assert_array_equal(clean.status_per_output, [OK] * 3, strict=False)
    for which, row, value in (0, 2, np.nan), (0, 22, np.inf), (1, 0, np.nan):
        spoilt = [Y.copy(), mean.copy()]
        spoilt[which][row, BAD] = value
        post, found = answers(*spoilt)
        assert post.status == INVALID and post.dof == clean.dof
        assert post.status_per_output.tolist() == [OK, INVALID, OK]
        for a, b in zip(found, expected):
            assert np.isnan(a[..., BAD]).all()
            assert_allclose(others(a), others(b), rtol=1e-9)


@pytest.mark.parametrize(
    ("route", "sigma"), [(by_fit, np.array([0.5, 1, 2])), (by_updates, 0.5), (by_summaries, 0.5)]
)
def test_a_bad_output_spoils_no_gradient(x64, route, sigma):
    X, Y = ordinary(24, 3, (3,))

    def loss(X, Y, scale, sigma):
        post = route(X, Y, blr.Prior(0.1, scale), sigma)
        pred = blr.predict(post, X[:2])
        each = post.log_evidence_per_output + (post.std * pred.std[0] * pred.mean[1]).sum(0)
        return others(each).sum()

    slopes = jax.jit(jax.grad(loss, (0, 1, 2, 3)))
    expected = jax.block_until_ready(slopes(X, Y, 2.0, sigma))  # JAX may be reading Y in place
    Y[2, BAD] = np.nan
    for a, b in zip(slopes(X, Y, 2.0, sigma), expected):
        assert_allclose(a, b, rtol=1e-8, atol=1e-11, equal_nan=False)


def test_a_bad_noise_spoils_only_its_output_and_is_stored(tmp_path):
    X, Y = ordinary(24, 3, (3,))
    fit = jax.jit(lambda sigma: blr.fit(X, Y, blr.Prior(), sigma))
    post, clean = fit(np.array([1, -1, 2.0])), fit(np.array([1, 1, 2.0]))
    blr.save(tmp_path / "file", post)
    for twin in post, blr.load(tmp_path / "file"), pickle.loads(pickle.dumps(post)):
        assert twin.status_per_output.tolist() == [OK, INVALID, OK]
        assert np.isnan(twin.std[:, BAD]).all()
        assert_allclose(others(twin.std), others(clean.std), rtol=1e-6)
    with pytest.raises(ValueError, match="sigma_y is not a positive"):
        blr.fit(X, Y, blr.Prior(), np.array([1, -1, 2.0]))


def test_a_sum_of_summaries_has_no_output_left():
    X, Y = ordinary(24, 3, (3,))
    Y[2, BAD] = np.nan

    @jax.jit
    def added(Y):
        summary = jax.tree.map(jnp.add, blr.summarize(X, Y), blr.summarize(X, X))
        return blr.condition(summary, blr.Prior(), 1.0).status_per_output

    assert added(Y).tolist() == [INVALID] * 3


def test_only_the_output_that_float32_rounds_is_flagged():
    X, Y = ordinary(24, 3, (3,))
    Y[:, BAD] += X[:, 0] * (1e8 + 0.5)
    with pytest.warns(RuntimeWarning, match="too coarse"):
        post = blr.fit(X, Y, blr.Prior(0.0, np.inf), 0.5)
    assert post.status_per_output.tolist() == [OK, blr.Status.ILL_CONDITIONED, OK]
    assert post.status == blr.Status.ILL_CONDITIONED


def awkward_outputs(n, d, k, dtype=float):
    """An intercept, and every seventh output so far from 0 that it needs the reflections."""
    X, Y = ordinary(n, d, (k,))
    X[:, 0] = 1
    Y[:, ::7] += 1e6 if dtype is float else 1e5
    return X.astype(dtype), Y.astype(dtype)


def assert_like_reference(post, X, Y, mean, scale, outputs, tolerance=1e-6, **options):
    found, std = np.asarray(post.mean), np.asarray(post.scale)
    for k in outputs:
        exact = reference.fit(
            X, Y[:, k], mean[:, k] if np.ndim(mean) else mean, scale, 0.5, **options
        )
        rounding = np.spacing(abs(found[:, k]))
        assert (abs(found[:, k] - exact.mean) <= tolerance * exact.scale + rounding).all()
        assert_allclose(std[:, k], exact.scale, tolerance)
        assert_allclose(post.log_evidence_per_output[k], exact.log_evidence, tolerance)
        assert_allclose(post.sigma_y[k], exact.sigma_y, tolerance)


@pytest.mark.parametrize("instructions", library.instruction_sets()[:-1] or [None])
def test_narrower_vectors_give_the_same(x64, instructions):
    X, Y = awkward_outputs(70, 9, 531)
    scale = np.r_[np.inf, np.full(8, 2.0)]
    with library.forced(instructions):
        post = blr.fit(X, Y, blr.Prior(0.0, scale), 0.5)
        assert_like_reference(post, X, Y, 0.0, scale, (0, 1, 530))
        batch = jax.vmap(lambda y: blr.fit(X, y, blr.Prior(0.0, scale), 0.5), 1)(Y)
        assert_allclose(batch.mean.T, post.mean, atol=1e-8)


@pytest.mark.parametrize("kind", ["some offsets", "all offsets", "collinear"])
def test_many_outputs_are_exact_by_every_way_to_a_posterior(x64, kind):
    n, d, k = 70, 9, 1541
    (X, Y), rng = awkward_outputs(n, d, k), np.random.default_rng(1)
    if kind == "all offsets":
        Y += 1e6
    if kind == "collinear":
        X[:, 2] = X[:, 1]
        X[:, 4] = X[:, 3] + 1e-5 * X[:, 4]
    mean, root = rng.normal(size=(d, k)), np.tril(rng.normal(size=(d, d))) + 3 * np.eye(d)
    root[0, 0] = 1e6
    root *= 1e3 if kind == "collinear" else 1
    weights, mask = np.resize([1.0, 0, 2, 0.5], n), np.arange(n) % 9 > 0
    Y[~mask], Y[2, BAD] = np.nan, np.nan

    @jax.jit
    def posteriors(X, Y, mean, root):
        prior = blr.Prior.from_root(mean, root)
        part = lambda s: {"X": X[s], "y": Y[s], "weights": weights[s], "mask": mask[s]}
        settings = {"prior": prior, "sigma_y": 0.5, "noise_dof": 3.0}
        updated = blr.update(blr.fit(**part(np.s_[:35]), **settings), **part(np.s_[35:67]))
        merged = blr.merge(blr.summarize(**part(np.s_[:35])), blr.summarize(**part(np.s_[35:])))
        return (
            blr.fit(**part(np.s_[:]), **settings),
            blr.update(updated, **part(np.s_[67:])),
            blr.condition(merged, **settings),
        )

    options = {"noise_dof": 3.0, "weights": weights, "mask": mask}
    for post in posteriors(X, Y, mean, root):
        assert_array_equal(post.status_per_output, np.where(np.arange(k) == BAD, INVALID, OK))
        assert np.isnan(post.mean[:, BAD]).all()
        assert_like_reference(post, X, Y, mean, root, (0, 2, 700, 701, k - 1), **options)


def test_many_outputs_in_float32_predict_and_draw_as_each_does_alone():
    (X, Y), key = awkward_outputs(40, 5, 1001, np.float32), jax.random.key(0)
    scale = np.float32([np.inf, 2, 2, 0, 2])
    post = blr.fit(X, Y, blr.Prior(0.25, scale), 0.5, noise_dof=3.0)
    assert_like_reference(post, X, Y, 0.25, scale, (0, 1, 500, 1000), 1e-5, noise_dof=3.0)
    # With a noise for each output, nothing is shared or cut into blocks.
    alone = blr.fit(X, Y, blr.Prior(0.25, scale), np.full(1001, 0.5, "f4"), noise_dof=3.0)

    def answers(post):
        pred = blr.predict(post, X[:11], weights=np.arange(11, dtype="f4"))
        return (
            post.std,
            post.cov,
            pred.mean,
            pred.scale,
            pred.latent_scale,
            blr.sample(key, post, 9),
        )

    for a, b in zip(answers(post), answers(alone)):
        assert_allclose(a, b, rtol=2e-5, atol=2e-6)


def test_many_outputs_have_the_gradient_of_their_sum(x64):
    X, Y = awkward_outputs(20, 3, 60)
    evidence = lambda X, y: blr.log_evidence(X, y, blr.Prior(0.0, np.array([1e6, 2, 2])), 0.5)
    apart = lambda X, Y: jax.vmap(evidence, (None, 1))(X, Y).sum()
    for a, b in zip(*(jax.jit(jax.grad(f, (0, 1)))(X, Y) for f in (evidence, apart))):
        assert_allclose(a, b, rtol=1e-6, atol=1e-7 * abs(b).max())


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_members_that_share_x_are_fitted_as_outputs(x64, outputs):
    X, Y = awkward_outputs(45, 9, 201)
    Y[3, BAD], mask, prior = np.nan, np.arange(45) % 5 > 0, blr.Prior(0.1, np.r_[np.inf, [2] * 8])
    members = np.moveaxis(Y.reshape(45, -1, *outputs), 1, 0)
    ways = (
        lambda y: blr.fit(X, y, prior, 0.5, mask=mask),
        lambda y: blr.condition(blr.summarize(X, y, mask=mask), prior, 0.5),
    )
    whole = jax.jit(ways[0])(Y)
    for way in ways:
        batch = jax.jit(jax.vmap(way))(members)
        assert_array_equal(batch.status_per_output.ravel(), whole.status_per_output)
        assert_allclose(batch.log_evidence_per_output.ravel(), whole.log_evidence_per_output, 1e-8)
        for a, b in (batch.mean, whole.mean), (batch.std, whole.std):
            assert_allclose(np.moveaxis(a, 0, 1).reshape(b.shape), b, atol=1e-8)


@pytest.mark.native
@pytest.mark.parametrize(("n", "d", "members"), [(100, 40, 200), (100, 40, 60), (200, 70, 24)])
def test_a_shared_x_gives_the_same_bits_on_every_call(x64, n, d, members):
    X, Y = ordinary(n, d, (members,))

    @jax.jit
    @partial(jax.vmap, in_axes=(1, 0))
    def results(y, sigma):
        fits = [blr.fit(X, y, blr.Prior(), noise) for noise in (0.5, sigma)]
        return fits, blr.summarize(X, y), blr.learn(X, y)

    # Whichever members a thread takes first, they must get the bits that they get later.
    sigma, order = np.linspace(0.5, 1, members), np.roll(np.arange(members), 8)
    first = results(Y, sigma)
    for _ in range(3):
        jax.tree.map(assert_array_equal, results(Y, sigma), first)
    moved = results(Y[:, order], sigma[order])
    jax.tree.map(lambda a, b: assert_array_equal(a, b[order]), moved[:2], first[:2])


def on_the_jax_path(function, *shapes, dtype="float64"):
    with library.forced("jax"):
        return jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


def test_the_jax_path_factors_a_shared_x_once(x64):
    fits = jax.vmap(lambda X, y: blr.fit(X, y, blr.Prior(), 0.5), (None, 0))
    text = on_the_jax_path(fits, (300, 40), (500, 300)).as_text()
    assert "500x40xf64" in text or "40x500x" in text
    assert not re.search(r"potrf.*tensor<\d+x40x40x", text)
