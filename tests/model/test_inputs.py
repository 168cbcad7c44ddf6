"""Gaps and units in an input are honoured or refused, and errors name their cause."""

from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from jax.experimental import sparse as jax_sparse
from numpy.testing import assert_allclose
from scipy import sparse

import jaxblr as blr
from jaxblr._base import inputs

from ..optional import pl, with_polars

X, y = np.column_stack([np.ones(6), np.arange(6.0)]), np.array([0, 2, 99, 6, 8, 11.0])
GAP, PRIOR = y == 99, blr.Prior(0.0, 10.0)
WITH_NONE = [None if gap else int(v) for v, gap in zip(y, GAP)]
DAYS = np.arange(6).astype("M8[D]")


class Quantity(np.ndarray):
    unit = "km"


class Wrapper:
    units = "km"

    def __array__(self, dtype=None, copy=None):
        return y


@pytest.mark.parametrize(
    "gappy",
    [
        list(np.ma.array(y, mask=GAP)),
        WITH_NONE,
        pd.Series(WITH_NONE, dtype="Int64"),
        pd.Series(WITH_NONE, dtype="Int64").astype(object),
        pd.Series(WITH_NONE, dtype="int64[pyarrow]"),
        *with_polars(lambda: [pl.Series(WITH_NONE), pl.Series(WITH_NONE).cast(pl.Decimal(9, 2))]),
        pa.array(WITH_NONE),
    ],
)
def test_gaps_are_honoured(gappy):
    with pytest.raises(ValueError, match="y is NaN or infinite at index 2"):
        blr.fit(X, gappy, PRIOR, 1.0)
    found, expected = (blr.fit(X, a, PRIOR, 1.0, mask=~GAP) for a in (gappy, y))
    np.testing.assert_array_equal(found.mean, expected.mean)


def test_gaps_inside_lists_and_frames():
    masked, expected = np.ma.array(y, mask=GAP), np.where(GAP, np.nan, y)
    np.testing.assert_array_equal(inputs.array("X", [[masked], [y]]), [[expected], [y]])
    flags = [True, None] * 3
    for frame in (
        pd.DataFrame({"unit": pd.array(WITH_NONE, "Int64"), "b": pd.array(flags, "boolean")}),
        *with_polars(lambda: [pl.DataFrame({"unit": WITH_NONE, "b": flags})]),
        pa.table({"unit": WITH_NONE, "b": flags}),
    ):
        np.testing.assert_array_equal(inputs.array("X", frame).T, [expected, [1, np.nan] * 3])


def of_summary(summary):
    return blr.condition(summary, PRIOR, 1.0).mean


def with_numpyro(X, y, **rows):
    from jaxblr.numpyro import CollapsedLinear

    return CollapsedLinear(X, PRIOR, 1.0, **rows).log_prob(y)


def twice(stack):
    batch = lambda X, y, **rows: blr.fit_batch(X, y, PRIOR, 1.0, **rows).mean
    return lambda *data, **rows: batch(
        *(stack([a, a]) for a in data), **{name: stack([a, a]) for name, a in rows.items()}
    )


TAKE_ROWS = {
    "fit": lambda X, y, **rows: blr.fit(X, y, PRIOR, 1.0, **rows).mean,
    "log_evidence": lambda X, y, **rows: blr.log_evidence(X, y, PRIOR, 1.0, **rows),
    "update": lambda X, y, **rows: blr.update(blr.init(2, PRIOR, 1.0), X, y, **rows).mean,
    "learn": lambda X, y, **rows: blr.learn(X, y, **rows).posterior.mean,
    "loo": lambda X, y, **rows: blr.loo(blr.fit(X, y, PRIOR, 1.0, **rows), X, y, **rows).std,
    "rolling": lambda X, y, **rows: blr.rolling(X, y, PRIOR, 1.0, **rows).posterior.mean,
    "summarize": lambda X, y, **rows: of_summary(blr.summarize(X, y, **rows)),
    "groups": lambda X, y, **rows: of_summary(blr.summarize_groups(X, y, [0] * 6, 1, **rows)[0]),
    "stream": lambda X, y, weights, mask: of_summary(blr.summarize_stream([(X, y, weights, mask)])),
    "batch": twice(np.ma.stack),
    "ragged batch": twice(list),
    "numpyro": with_numpyro,
}


@pytest.mark.parametrize("name", TAKE_ROWS)
def test_a_masked_entry_drops_its_row(name):
    plain, kept = {"X": X, "y": y, "weights": np.ones(6)}, np.arange(6) < 5
    expected = TAKE_ROWS[name](X, y, weights=plain["weights"], mask=kept & ~GAP)
    for argument, dtype in ("X", float), ("y", int), ("y", object), ("weights", float):
        gaps = np.c_[0 * GAP, GAP] if argument == "X" else GAP
        given = plain | {argument: np.ma.array(plain[argument].astype(dtype), mask=gaps)}
        found = TAKE_ROWS[name](given["X"], given["y"], weights=given["weights"], mask=kept)
        assert_allclose(found, expected, 1e-6)


def test_a_mask_passes_through_features_and_scores():
    x, targets = np.ma.array(X[:, 1], mask=GAP), np.ma.array(y, mask=GAP)
    expected = blr.rolling(X, y, PRIOR, 1.0, mask=~GAP)
    for build in blr.features.with_intercept, lambda x: blr.features.polynomial(x, 1):
        assert_allclose(blr.rolling(build(x), y, PRIOR, 1.0).log_evidence, expected.log_evidence)
    shared = blr.fit_batch(X, np.ma.stack([y, targets]), PRIOR, 1.0, in_axes=(None, 0, None, None))
    assert_allclose(shared.mean[1], expected.posterior.mean[-1], 1e-6)
    pred = blr.predict(shared[1], X)
    assert_allclose(pred.log_prob(targets), np.where(GAP, 0, pred.log_prob(y)))


def test_masks_and_group_ids_may_be_masked_arrays_without_gaps():
    ids, keep = np.arange(6) % 2, np.ma.array(~GAP, mask=False)
    assert blr.summarize_groups(X, y, np.ma.array(ids), 2, mask=keep).count.tolist() == [2, 3]
    with pytest.raises(TypeError, match="group is missing at index 2"):
        blr.summarize_groups(X, y, np.ma.array(ids, mask=GAP), 2)
    for mask in (
        np.ma.array(~GAP, mask=GAP),
        *with_polars(lambda: [pl.Series([True, True, None] * 2)]),
    ):
        with pytest.raises(TypeError, match=r"mask is missing at index 2.*Fill"):
            blr.fit(X, y, PRIOR, 1.0, mask=mask)
        with pytest.raises(TypeError, match="mask is missing at index 2"):
            blr.fit_batch(X[None], y[None], PRIOR, 1.0, mask=mask)


@pytest.mark.parametrize(
    "value, words",
    [
        (DAYS, "datetime64.*Divide by a unit"),
        (DAYS - DAYS[0], "timedelta64.*Divide by a unit"),
        (list(DAYS - DAYS[0]), "timedelta64.*Divide by a unit"),
        (np.array([1.0, np.timedelta64(1, "ns")], object), "timedelta64"),
        (np.ma.array(DAYS, mask=GAP), "datetime64"),
        (pd.Series(DAYS).dt.tz_localize("UTC"), "datetime64"),
        (pd.DataFrame({"a": y, "t": DAYS - DAYS[0]}), "timedelta64"),
        *with_polars(lambda: [(pl.DataFrame({"a": y, "t": DAYS}), "Date")]),
        (pa.array(DAYS), "datetime64"),
        (y.view(Quantity), "the unit km"),
        (Wrapper(), "the unit km"),
        ([y, y.view(Quantity)], "the unit km"),
        (np.ma.array(y.view(Quantity)), "the unit km"),
        (sparse.csr_array(X), r"sparse csr_array.*toarray\(\)"),
        (sparse.csr_matrix(y[:, None]), r"sparse csr_matrix.*toarray\(\)"),
        (jax_sparse.BCOO((y[:1], np.zeros((1, 1), np.int32)), shape=(6,)), r"todense\(\)"),
        (np.array([1.0, "2"], object), "the str '2'"),
    ],
)
def test_what_numpy_would_misread_is_refused(value, words):
    for call in (
        lambda: blr.fit(X, value, PRIOR, 1.0),
        lambda: blr.fit(value, y, PRIOR, 1.0),
        lambda: blr.fit_batch(X[None], value, PRIOR, 1.0),
        lambda: blr.fit_batch([X], [value], PRIOR, 1.0),
        lambda: blr.summarize_stream([(X, y, value)]),
        lambda: blr.Prior(value),
    ):
        with pytest.raises(TypeError, match=words):
            call()


def test_numbers_held_as_objects():
    exact = np.array([[Decimal(1), Fraction(i)] for i in range(6)])
    found = blr.fit(exact, [Decimal(v) for v in y], PRIOR, Decimal(1))
    np.testing.assert_allclose(found.mean, blr.fit(X, y, PRIOR, 1.0).mean)


def test_a_nan_column_of_y_is_named():
    empty, holed = np.c_[y, y * np.nan], np.c_[y, np.where(GAP, np.nan, y)]
    with pytest.raises(ValueError, match=r"Column 1 of y has no finite value.*drop that column"):
        blr.fit(X, empty, PRIOR, 1.0)
    with pytest.raises(ValueError, match=r"at index 2\..*in column 1 of y.*mask=np.isfinite"):
        blr.fit(X, holed, PRIOR, 1.0)


@pytest.mark.parametrize(
    "cov, words",
    [
        ([[1, 0.5], [0.2, 1]], r"symmetric, but cov\[0, 1\] is 0.5 and cov\[1, 0\] is 0.2"),
        ([[1, 2], [2, 1]], "positive semi-definite.*eigenvalue -1"),
        ([[1, 0], [0, -3]], r"the variance cov\[1, 1\] is -3"),
        ([[1, 0], [0, np.nan]], r"finite, but cov\[1, 1\] is nan"),
        ([[0, 1], [1, 1]], r"0 beside a variance of 0 or inf, but cov\[0, 1\] is 1"),
    ],
)
def test_from_cov_says_what_failed_and_by_how_much(cov, words):
    with pytest.raises(ValueError, match=words):
        blr.Prior.from_cov(0.0, np.array(cov, float))


def test_from_cov_keeps_small_directions_beside_a_pinned_weight():
    cov = np.pad(1e6 + np.eye(19), (1, 0)).astype("float32")
    targets = np.resize([2.0, -2.0], 20)
    post = blr.fit(np.eye(20), targets, blr.Prior.from_cov(0, cov), 0.1)
    np.testing.assert_allclose(post.mean[1], -1.9812, atol=1e-4)


@pytest.mark.filterwarnings("ignore:ILL_CONDITIONED")
def test_a_summary_keeps_or_flags_a_nearly_dependent_column(x64):
    signs = np.resize([1.0, -1.0], 100)
    summary = blr.summarize(np.c_[np.ones(100), 1 + 2.0**-43 * signs], signs)
    post = blr.condition(summary, blr.Prior(0, 1e11), 1.0)
    assert post.status != blr.Status.OK or np.allclose(post.mean, [-5.648e10, 5.648e10], rtol=1e-3)


def test_a_prior_s_leaves_do_not_hold_what_it_was_given():
    given = np.array([5400000.2, 1.0])
    prior = blr.Prior(given, 0.01)
    given[0] = 0
    assert [a.dtype for a in jax.tree.leaves(prior)] == [np.float32] * 2
    assert jax.tree.structure(prior) == jax.tree.structure(blr.Prior(np.zeros(2, "float32")))
    with jax.enable_x64(True):
        assert np.asarray(prior._unrounded().mean)[0] == 5400000.2
        assert np.asarray(jax.tree.map(lambda a: 2 * a, prior)._unrounded().mean)[1] == 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", ["sorted dummies", "sorted bumps"])
def test_a_tall_numpy_array_gives_the_result_of_a_jax_array(dtype, columns):
    """It is summarised in blocks, in which these columns are zero or nearly so."""
    rng, n = np.random.default_rng(0), 2**20 + 5
    x = np.linspace(0, 4, n, endpoint=False)[:, None] - np.arange(4)
    X = (x // 1 == 0) if columns == "sorted dummies" else np.exp(-8 * x**2)
    y, weights = X @ np.arange(4) + rng.normal(size=n), rng.uniform(0.5, 2, n)
    X, y, weights, mask = *(a.astype(dtype) for a in (X, y, weights)), np.arange(n) % 7 > 0
    X[0] = np.nan
    with jax.enable_x64(dtype == "float64"):
        found, expected = (blr.learn(a, y, weights=weights, mask=mask) for a in (X, jnp.asarray(X)))
        assert found.status == blr.Status.OK and found.posterior.mean.dtype == dtype
        tolerance = 1e-5 if dtype == "float32" else 1e-9
        assert_allclose(found.posterior.mean, expected.posterior.mean, atol=tolerance)
        assert_allclose(found.log_evidence, expected.log_evidence, tolerance)
        with pytest.raises(ValueError, match="at index 0"):
            blr.summarize(X, y)
