"""The scikit-learn estimator."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import statsmodels.api as sm
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxblr.sklearn import BayesianLinearRegressor

from .optional import pl, with_polars
from .problems import ordinary

X, Y = ordinary(41, 3, (2,))
y = Y[:, 0] + 5


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore:.*SD of exactly 0")  # some checks fit pure noise
@pytest.mark.slow
def test_it_passes_scikit_learns_checks():
    results = check_estimator(BayesianLinearRegressor())
    assert len(results) > 50 and not jax.config.jax_enable_x64


def test_a_flat_prior_is_least_squares_on_unix_timestamps():
    times = X * [3600, 1, 1] + [1.8e9, 0, 0]
    model = BayesianLinearRegressor(prior_scale=np.inf, noise_dof=0).fit(times, y)
    centred = sm.add_constant(times - [1.8e9, 0, 0])
    peer = sm.OLS(y, centred).fit()
    np.testing.assert_allclose(np.transpose(model.coef_interval()), peer.conf_int()[1:], 1e-8)
    expected = peer.get_prediction(centred)
    np.testing.assert_allclose(
        np.transpose(model.predict_interval(times)), expected.conf_int(obs=True)
    )
    np.testing.assert_allclose(times @ model.coef_ + model.intercept_, peer.fittedvalues)
    std, cov = model.predict(times, return_std=True)[1], model.predict(times, return_cov=True)[1]
    np.testing.assert_allclose(np.diag(cov), std**2)
    assert type(std) is np.ndarray and std.dtype == np.float64


@pytest.mark.parametrize("d", [3, 120], ids=["tall", "wide"])
def test_partial_fits_and_counts_equal_one_fit(d):
    X, Y = ordinary(41, d, (2,))
    counts = np.arange(41) % 3
    whole = BayesianLinearRegressor().fit(X.repeat(counts, 0), Y.repeat(counts, 0))
    model = BayesianLinearRegressor().partial_fit(X[1:2], Y[1:2])
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[2:], Y[2:], counts[2:])
    for name in "coef_", "coef_std_", "intercept_", "intercept_std_", "log_evidence_":
        np.testing.assert_allclose(getattr(model, name), getattr(whole, name), 1e-5, 1e-6)
    assert model.predict(X[:4], return_cov=True)[1].shape == (4, 4, 2)


def test_an_early_row_of_no_weight_leaves_no_trace():
    model = BayesianLinearRegressor().partial_fit([[1e13] * 3], [1e13], [1e-40]).partial_fit(X, y)
    model.partial_fit(X, y, 0 * y)
    with pytest.raises(ValueError, match="scale_mode"):
        model.set_params(scale_mode="none").fit(X[:, :1], y)
    with pytest.raises(ValueError, match="fit_intercept"):
        model.set_params(fit_intercept=False).partial_fit(X, y)
    np.testing.assert_allclose(model.predict(X), BayesianLinearRegressor().fit(X, y).predict(X))


class Quantity(np.ndarray):
    unit = "m"


DAYS = np.arange(41).astype("datetime64[D]").astype("datetime64[us]")
SPANS = DAYS - DAYS[0]


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (DAYS, "datetime64"),
        (SPANS, "timedelta64"),
        (list(SPANS), "timedelta64"),
        (np.array(list(SPANS.astype("m8[ns]")), object), "timedelta64"),
        (y.view(Quantity), "Quantity"),
        (pd.Series(DAYS), "datetime64"),
        (pd.Series(DAYS).dt.tz_localize("UTC"), "datetime64.*UTC"),
        (pd.Series(DAYS).dt.to_period("D"), "period"),
        (pd.Series(DAYS, dtype="category"), "category"),
        (pd.Series(SPANS), "timedelta64"),
        *with_polars(
            lambda: [
                (pl.Series(DAYS), "Datetime"),
                (pl.Series(DAYS).dt.date(), "Date"),
                (pl.Series(DAYS).dt.time(), "Time"),
                (pl.Series(SPANS), "Duration"),
            ]
        ),
        (pa.array(DAYS), "timestamp"),
        (pa.chunked_array([SPANS]), "duration"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_units_are_never_stripped(column, kind):
    tables = {"pandas": pd.DataFrame, "polars": pl and pl.DataFrame, "pyarrow": pa.table}
    if table := tables.get(type(column).__module__.split(".")[0]):
        rows, words = table({"a": y, "t": column, "b": y}), f"'t' of X has the type {kind}"
    else:
        rows = [[a] for a in column] if isinstance(column, list) else column[:, None]
        words = f"X has the type {kind}"
    model = BayesianLinearRegressor().fit(X, y)
    for call, message in [
        (lambda: model.fit(rows, y), words),
        (lambda: model.predict(rows), words),
        (lambda: model.predict_interval(rows), words),
        (lambda: model.partial_fit(X, column), f"y has the type {kind}"),
        (lambda: model.fit(X, y, column), f"sample_weight has the type {kind}"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_missing_values_are_never_stripped():
    model, gap, ones = BayesianLinearRegressor().fit(X, y), np.arange(41) == 3, np.ones(41)
    masked = np.ma.array(X, mask=np.tile(gap[:, None], 3))
    nulls = pa.array(ones, mask=gap)
    nullable = pd.Series(ones, dtype="Int64").mask(gap)
    columns = np.ma.array(ones, mask=gap), nulls, nullable, *with_polars(lambda: [pl.Series(nulls)])
    tables = (
        masked,
        list(masked),
        *(
            table(dict.fromkeys("abc", column))
            for table, column in zip((pa.table, pd.DataFrame, pl and pl.DataFrame), columns[1:])
        ),
    )
    for column in columns:
        for arguments in (X, column), (X, y, column):
            with pytest.raises(ValueError, match=r"masked|NaN"):
                model.fit(*arguments)
    for table in tables:
        with pytest.raises(ValueError, match=r"masked|NaN"):
            model.fit(table, y)
    with pytest.raises(ValueError, match="masked"):
        model.predict(masked)
    np.testing.assert_array_equal(model.predict(np.ma.array(X)), model.predict(X))
    model.fit(pd.DataFrame(X, columns=["unit", "units", "mask"]), pd.Series(y))


def test_bad_targets_and_weights():
    fit = BayesianLinearRegressor().fit
    with pytest.raises(TypeError, match=r"y is sparse.*toarray"):
        fit(X, scipy.sparse.csr_array(Y))
    for weights, words in (-1, "negative"), (0, "zero"), ([1, 2], r"shape \(41,\)"):
        with pytest.raises(ValueError, match=words):
            fit(X, y, weights)


def test_overconfidence_is_warned_of():
    with pytest.warns(UserWarning, match="fits their noise"):
        BayesianLinearRegressor(scale_mode="ard", integrate=False).fit(X[:4], X[:4] @ [1, 2, 3])
    with pytest.warns(UserWarning, match="counts rows"):
        BayesianLinearRegressor().fit(X, y, np.full(41, 1 / 41))


def test_folds_of_different_lengths_do_not_compile(on_cpu):
    BayesianLinearRegressor().fit(X, y)
    events = []
    listener = lambda event, *_, **__: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(listener)
    scores = cross_val_score(BayesianLinearRegressor(), X, y, cv=4)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert scores.min() > 0.5 and not any("compile" in event for event in events)


def test_it_works_in_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(
        StandardScaler().set_output(transform="pandas"), BayesianLinearRegressor()
    )
    search = GridSearchCV(pipeline, {"bayesianlinearregressor__prior_scale": [0, 1]}, cv=2)
    best = search.fit(pd.DataFrame(X, columns=list("abc")), y).best_estimator_[-1]
    assert best.prior_scale == 1 and list(best.feature_names_in_) == list("abc")


def test_heavy_tails_keep_the_rows_and_resist_an_outlier():
    spoiled, counts = Y + 1e6 * (np.arange(41) == 4)[:, None], np.arange(41) % 3
    robust = lambda: BayesianLinearRegressor(tails="student")
    whole = robust().fit(X.repeat(counts, 0), spoiled.repeat(counts, 0))
    model = (
        robust().partial_fit(X[1:2], spoiled[1:2]).partial_fit(X[2:9], spoiled[2:9], counts[2:9])
    )
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[9:], spoiled[9:], counts[9:])
    for name in "coef_", "coef_std_", "intercept_std_", "tail_dof_", "log_evidence_":
        np.testing.assert_allclose(getattr(model, name), getattr(whole, name), 1e-6)
    clean = robust().fit(X, Y, counts * (np.arange(41) != 4))
    assert (abs(model.coef_ - clean.coef_) < 0.1 * clean.coef_std_).all()


def test_heavy_tails_reach_the_intervals_of_observations_alone():
    model, plain = (BayesianLinearRegressor(tails=t).fit(X, y) for t in (2, "normal"))
    width = lambda level, latent: np.diff(model.predict_interval(X, level, latent), axis=0)
    assert (width(0.99, False) / width(0.5, False) > 8).all()
    assert (width(0.99, True) / width(0.5, True) < 4.2).all()
    assert (model.tail_dof_, plain.tail_dof_) == (2, np.inf)
    with pytest.raises(ValueError, match="Use fit"):
        plain.set_params(tails=4).partial_fit(X, y)


def test_an_estimator_from_before_heavy_tails_has_normal_ones():
    model = pickle.loads((Path(__file__).parent / "version2/models/estimator.pickle").read_bytes())
    assert model.get_params()["tails"] == "normal" and np.all(model.tail_dof_ == np.inf)
