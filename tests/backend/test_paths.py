"""The native path against the JAX path, statuses included, with every instruction set."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxblr as blr
from jaxblr._backend import library

pytestmark = pytest.mark.native

MEMBERS = 11
FAULTS = "none", "offset", "duplicate", "zero", "few", "empty", "nan", "negative", "huge", "exact"


def member(seed, fault, n, d, k, full):
    rng = np.random.default_rng(seed)
    X, weights = rng.normal(size=(n, d)), rng.uniform(0.2, 3, n) * (rng.uniform(size=n) < 0.9)
    mask, noise = rng.uniform(size=n) < 0.9, 0.3
    scale = rng.choice([0, 0.5, 3, 1e3, np.inf], d, p=[0.1, 0.3, 0.3, 0.1, 0.2])
    match fault:
        case "offset":
            X[:, 0], X[:, -1] = 1, X[:, -1] + 2e3
        case "duplicate":
            X[:, -1] = X[:, 0]
        case "zero":
            X[:, rng.integers(d)] = 0
        case "few" | "empty":
            mask[rng.integers(1, d + 1) * (fault == "few") :] = False
        case "nan":
            X[rng.integers(n), rng.integers(d)] = np.nan
        case "negative":
            weights[rng.integers(n)] = -1
        case "huge":
            X[:, -1], scale = X[:, 0], np.full(d, 1e15)
        case "exact":
            noise = 1e-4
    Y = np.nan_to_num(X) @ rng.normal(size=(d, k)) + noise * rng.normal(size=(n, k))
    if full:
        root = rng.normal(size=(d, d + 2)) * np.where(np.isinf(scale), 0, scale)[:, None]
        scale = np.where(np.diag(np.isinf(scale)), np.inf, root @ root.T)
    prior = rng.normal(size=d) * rng.integers(2), scale
    return X, Y, weights, mask, *prior, noise * rng.uniform(1, 2, k), rng.choice([0, 3.0, 1e9])


def prior_of(mean, scale):
    return (blr.Prior.from_cov if scale.ndim == 2 else blr.Prior)(mean, scale)


def fitted(X, Y, weights, mask, mean, scale, sigma, dof):
    return blr.fit(X, Y, prior_of(mean, scale), sigma, noise_dof=dof, weights=weights, mask=mask)


def known_noise(X, Y, weights, mask, mean, scale, sigma, dof):
    return blr.fit(X, Y, prior_of(mean, scale), sigma[0])


def summarized(X, Y, weights, mask, mean, scale, sigma, dof):
    whole = blr.summarize(X, Y, weights=weights, mask=mask)
    summary = blr.merge(blr.discount(whole, 0.5), blr.summarize(X[:1], Y[:1], mask=mask[:1]))
    return blr.condition(summary, prior_of(mean, scale), sigma[0], noise_dof=dof)


def grouped(X, Y, weights, mask, mean, scale, sigma, dof):
    groups = blr.summarize_groups(
        X, Y, np.arange(len(X)) % 7 // 6 * 5, 6, weights=weights, mask=mask
    )
    return blr.condition(groups[0], prior_of(mean, scale), sigma[0])


def updated(X, Y, weights, mask, mean, scale, sigma, dof):
    post = blr.init(X.shape[1], prior_of(mean, scale), sigma, noise_dof=dof, n_outputs=len(sigma))
    for rows in slice(2), slice(2, None):
        post = blr.update(post, X[rows], Y[rows], weights=weights[rows], mask=mask[rows])
    return post


@cache
def program(route):
    def one(*arguments):
        post = route(*arguments)
        pred = blr.predict(post, jnp.nan_to_num(arguments[0][:9]), weights=arguments[2][:9])
        values = (
            post.scale,
            post.sigma_y,
            post.dof,
            post.log_evidence,
            pred.scale,
            pred.latent_scale,
        )
        means = (post.mean, post.scale), (pred.mean, pred.scale)
        return (post.status, pred.status), values, means

    return jax.jit(jax.vmap(one))


def assert_same(found, expected, tolerance):
    np.testing.assert_array_equal(found[0], expected[0])
    rough = np.asarray(expected[0][0]) == blr.Status.ILL_CONDITIONED
    for a, b in zip(found[1], expected[1]):
        np.testing.assert_allclose(np.array(a)[~rough], np.array(b)[~rough], tolerance, tolerance)
    for (a, _), (b, sd) in zip(*jax.device_get((found[2], expected[2]))):
        np.testing.assert_array_equal(np.isnan(a[~rough]), np.isnan(b[~rough]))
        assert not (abs(a - b) > tolerance * (sd + abs(b)))[~rough].any()


CASES = [
    (fitted, "float32", (25, 3, 2), True),
    (fitted, "float64", (90, 17, 1), False),
    (known_noise, "float32", (12, 2, 1), False),
    (known_noise, "float64", (700, 9, 3), True),
    (summarized, "float32", (30, 9, 2), False),
    (grouped, "float64", (40, 3, 1), False),
    (updated, "float32", (24, 4, 2), False),
]


@pytest.mark.slow
@pytest.mark.parametrize("route, dtype, shape, full", CASES)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), faults=st.lists(st.sampled_from(FAULTS), min_size=MEMBERS))
def test_the_paths_agree(route, dtype, shape, full, seed, faults):
    members = [member([seed, i], faults[i], *shape, full) for i in range(MEMBERS)]
    batch = [np.stack(a).astype(bool if i == 3 else dtype) for i, a in enumerate(zip(*members))]
    tolerance = 1e-4 if dtype == "float32" else 1e-6
    with jax.enable_x64(dtype == "float64"):
        with library.forced("jax"):
            expected = jax.device_get(program(route)(*batch))
        for instructions in library.instruction_sets():
            with library.forced(instructions):
                assert_same(program(route)(*batch), expected, tolerance)
                # One member takes the code that is vectorised along the rows.
                first = lambda tree: jax.tree.map(lambda a: a[:1], tree)
                assert_same(program(route)(*first(batch)), first(expected), tolerance)


@cache
def pullback(route, everything):
    def loss(moving, still, probes):
        arguments = [a if m is None else m for m, a in zip(moving, still)]
        post = route(*arguments)
        pred = blr.predict(post, arguments[0][:3], weights=arguments[2][:3] + 1)
        parts = (
            post.log_evidence,
            *([pred.mean, pred.scale, pred.latent_scale, pred.dof] * everything),
        )
        finite = lambda a: jnp.where(jnp.isfinite(a), a, 0).sum()
        return sum(p * finite(a) for p, a in zip(probes, parts)), post.status

    return jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "route, dtype, shape, full, moving, everything",
    [
        (fitted, "float64", (25, 3, 2), True, range(8), True),
        (known_noise, "float32", (60, 19, 1), False, range(8), False),
        (known_noise, "float64", (12, 5, 2), False, [4, 5, 6], True),
        (summarized, "float64", (12, 3, 2), False, range(8), True),
        (updated, "float64", (24, 4, 2), False, range(1, 8), True),
    ],
)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_the_gradients_agree(route, dtype, shape, full, moving, everything, seed):
    faults = ["none", "offset", "zero", "few", "empty", "negative", "exact"] * 2
    members = [member([seed, i], faults[i], *shape, full) for i in range(MEMBERS)]
    if route is updated:  # the documented limit for a weight of 0 before far more precise rows
        for _, _, weights, mask, *_ in members:
            mask[:2] &= weights[:2] != 0
    batch = [np.stack(a).astype(bool if i == 3 else dtype) for i, a in enumerate(zip(*members))]
    arguments = [a if i in moving and i != 3 else None for i, a in enumerate(batch)], batch
    arguments += (np.random.default_rng(seed).normal(size=(MEMBERS, 5)).astype(dtype),)

    def check(count):
        found = pullback(route, everything)(*jax.tree.map(lambda a: a[:count], arguments))[0]
        for i, (a, b) in enumerate(zip(jax.tree.leaves(found), jax.tree.leaves(expected))):
            for j in np.flatnonzero(status[:count] != blr.Status.ILL_CONDITIONED):
                size = abs(np.nan_to_num(b[j])).max() + 1
                atol = size * (1e-4 if dtype == "float32" else 1e-6)
                np.testing.assert_allclose(
                    np.array(a)[j], b[j], 0, atol, err_msg=f"{i} {faults[j]}"
                )

    with jax.enable_x64(dtype == "float64"):
        with library.forced("jax"):
            expected, status = jax.device_get(pullback(route, everything)(*arguments))
        for instructions in library.instruction_sets():
            with library.forced(instructions):
                check(MEMBERS), check(1)
