"""`fit_table` with groups, and `rolling_table`."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.regression.rolling import RollingOLS

import jaxblr as blr
from jaxblr._tables import design

from .test_formulas import LIBRARIES, column, same


def sales(groups=8, rows=12, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(groups * rows) % groups
    t = pd.DataFrame(
        {"store": [f"s{i:03}" for i in g], "region": g % 2, "day": np.arange(len(g)) // groups}
    )
    t["price"], t["w"] = rng.normal(3, 1, len(g)), rng.uniform(0.5, 2, len(g))
    t["shift"] = np.array(list("abc"))[t.day % 3]
    level, slope = rng.normal([[10], [-1]], [[1], [0.3]], (2, groups))
    t["units"] = level[g] + slope[g] * t.price + (t["shift"] == "b") + rng.normal(size=len(g))
    return t


@pytest.mark.parametrize("noise", ["shared", "independent"])
def test_pooling_is_that_of_fit_groups(noise):
    t = sales().assign(b=lambda t: t["shift"] == "b", c=lambda t: t["shift"] == "c")
    options = {"by": "store", "varying": ["intercept", "price"], "noise": noise, "weights": "w"}
    model = blr.fit_table(t, "units ~ price + C(shift)", **options)
    groups = blr.fit_groups(t, y="units", x=["price", "b", "c"], integrate=True, **options)
    new = t.assign(store=t.store.where(t.day > 3, "new"))
    same(model.predict(new), groups.predict(new), 1e-6)
    same(model.population().drop(columns="term"), groups.population().drop(columns="term"), 1e-6)
    assert model.labels == groups.labels and model.converged and "8 groups" in repr(model)
    alone = model.predict(new.assign(row=new.index), total_by="row").drop(columns="row")
    same(alone, model.predict(new))
    for ask in (
        lambda fit: fit.coefficients().drop(columns="term"),
        lambda fit: fit.predict(new, total_by="day"),
        lambda fit: fit.residuals(t),
        lambda fit: fit.update(new).predict(t),
    ):
        same(ask(model), ask(groups), 1e-6)
    assert_allclose(groups.prior.cov, model.prior.cov, 1e-6, 1e-12)
    assert_allclose(blr.compare({"a": model, "b": groups}).log_evidence, model.log_evidence)


def one_way(t, new, S):
    """A random intercept by dense quadrature: its log evidence, and the moments of S f(new)."""
    X, Xn = (np.c_[np.ones(len(a)), a.price] for a in (t, new))
    match = lambda a, b: 1.0 * (a.store.to_numpy()[:, None] == b.store.to_numpy())
    y, n, logs, means, variances = t.units.to_numpy(), len(t) - 2, [], [], []
    for r in np.tan((np.arange(400) + 0.5) / 400 * np.pi / 2):
        P = np.linalg.inv(np.eye(len(t)) + r**2 * match(t, t))
        M, cross = np.linalg.inv(X.T @ P @ X), r**2 * match(new, t)
        m = M @ X.T @ P @ y
        rss, left = (y - X @ m) @ P @ y, Xn - cross @ P @ X
        log_det = np.linalg.slogdet(P)[1] + np.linalg.slogdet(M)[1]
        logs.append(special.gammaln(n / 2) - n / 2 * np.log(np.pi * rss) + log_det / 2)
        means.append(S @ (Xn @ m + cross @ P @ (y - X @ m)))
        cov = r**2 * match(new, new) - cross @ P @ cross.T + left @ M @ left.T
        variances.append((S @ cov @ S.T).diagonal() * rss / (n - 2))
    weights = special.softmax(logs)
    mean = weights @ means
    std = np.sqrt(weights @ (variances + (means - mean) ** 2))
    return special.logsumexp(logs) - np.log(400), mean, std


@pytest.mark.accuracy
@pytest.mark.parametrize(("groups", "rows"), [(6, 3), (30, 2)])
def test_the_pooled_evidence_and_totals_are_integrated(groups, rows):
    t = sales(groups, rows)
    new = pd.concat([t, t[:4].assign(store=["x", "x", "y", "z"], region=2)])
    model = blr.fit_table(t, "units ~ price", by="store", varying="intercept")
    evidence, mean, std = one_way(t, new, np.eye(3)[new.region].T)
    found = model.predict(new, total_by="region")
    assert_allclose(model.log_evidence, evidence, atol=0.01)
    assert list(found.region) == [0, 1, 2] and (abs(found["mean"] - mean) < 0.02 * std).all()
    assert_allclose(found.latent_std, std, 0.03)


@pytest.mark.parametrize("cov", ["full", "diagonal"])
def test_the_evidence_of_several_varying_terms_averages_over_the_hyperprior(cov):
    t = sales(4, 3).assign(price=lambda t: t.price - 3)
    X, y, rng = np.c_[np.ones(12), t.price], t.units.to_numpy(), np.random.default_rng(0)
    G, (A, B) = X.T @ X / 12, rng.normal(size=(2, 200_000, 2, 2))
    if cov == "full":  # the ratio of two Gaussian matrices is a matrix Cauchy
        L = np.linalg.inv(np.linalg.cholesky(G)).T @ np.linalg.solve(A, B)
    else:
        L = np.eye(2) * A / B / G.diagonal() ** 0.5
    V = np.eye(12) + (X @ L) @ (X @ L).mT * (t.store.to_numpy()[:, None] == t.store.to_numpy())
    R = np.linalg.qr(np.linalg.solve(C := np.linalg.cholesky(V), np.c_[X, y]), mode="r")
    logs = np.log(abs(np.linalg.diagonal(R))) @ [-1, -1, -10] - np.log(np.linalg.diagonal(C)).sum(1)
    expected = special.logsumexp(logs) - np.log(len(logs)) + special.gammaln(5) - 5 * np.log(np.pi)
    model = blr.fit_table(t, "units ~ price", by="store", cov=cov)
    assert_allclose(model.log_evidence, expected, atol=0.05)


def test_the_evidence_penalises_a_term_that_does_not_vary():
    t = sales(40, 20)
    fit = lambda *terms: blr.fit_table(t, "units ~ price + shift + w", by="store", varying=terms)
    models = {"less": fit("intercept"), "true": fit("intercept", "price")}
    models |= {"more": fit("intercept", "price", "w")}
    models |= {"none": blr.fit_table(t, "units ~ price + shift + w", prior="flat")}
    assert blr.compare(models).probability[1] > 0.9


@pytest.mark.parametrize("varying", [None, ["intercept"], ["price", "w"]])
def test_totals_at_the_maximum_are_those_of_the_joint_gaussian(varying):
    t = sales(9, 5)
    new = pd.concat([t[::2], t[:4].assign(store=["x", "x", "y", "z"], region=[0, 0, 0, 2])])
    options = {"by": "store", "weights": "w", "varying": varying, "integrate": False}
    model = blr.fit_groups(t, y="units", x=["price", "w"], **options)
    columns = lambda a: np.c_[np.ones(len(a)), a.price, a.w]
    match = lambda a, b: a.store.to_numpy()[:, None] == b.store.to_numpy()
    between = lambda a, b: np.where(match(a, b), columns(a) @ model.prior.cov @ columns(b).T, 0)

    X, y, S = columns(t), t.units.to_numpy(), np.eye(3)[new.region].T
    P, cross = np.linalg.inv(between(t, t) + np.diag(model.sigma_y**2 / t.w)), between(new, t)
    M, left = np.linalg.inv(X.T @ P @ X), columns(new) - cross @ P @ X
    mean = cross @ P @ y + left @ M @ X.T @ P @ y
    cov = between(new, new) - cross @ P @ cross.T + left @ M @ left.T
    totals, latent = model.predict(new, total_by="region"), (S @ cov @ S.T).diagonal()
    assert_allclose(totals["mean"], S @ mean, 1e-8)
    assert_allclose(totals.latent_std**2, latent, 1e-8)
    assert_allclose(totals["std"] ** 2, latent + S @ (model.sigma_y**2 / new.w), 1e-8)
    assert_allclose(model.predict(new).latent_std ** 2, cov.diagonal(), 1e-8)


@pytest.mark.parametrize("options", [{}, {"integrate": False}, {"noise": "independent"}], ids=str)
def test_timestamps_cost_pooled_intervals_no_digits(options):
    t = sales()

    def widths(offset):
        rows = t.assign(day=t.day + offset)
        model = blr.fit_groups(rows, y="units", x="day", by="store", **options)
        return np.r_[model.predict(rows).latent_std, model.predict(rows, total_by="region")["std"]]

    assert_allclose(widths(5e9), widths(0), 1e-3)


def test_the_order_of_rival_columns_does_not_choose_which_varies():
    t = sales(12).assign(late=lambda t: t.day + t.region, northern=lambda t: t.region == 1)
    t = t.assign(both=t.day * t.northern)
    for x in ["day", "northern", "both"], ["day", "late"]:
        first, other = (blr.fit_groups(t, y="units", x=x[::way], by="store") for way in (1, -1))
        assert_allclose(other.predict(t), first.predict(t), 1e-5)
        assert other._options.varying == (True, *[False] * (len(x) - 1), True)


def test_groups_that_a_column_fits_exactly_are_flagged():
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        blr.fit_groups(sales().assign(copy=lambda t: t.units), y="units", x="copy", by="store")


@pytest.mark.parametrize("dof", [1.5, 4])
def test_totals_over_many_groups_with_their_own_noises_cover(dof):
    rng, g, covered = np.random.default_rng(0), np.repeat(np.arange(130), 10), []
    for _ in range(200):
        noise = np.sqrt(dof / rng.chisquare(dof, 130))[g] * rng.normal(size=len(g))
        t = pd.DataFrame({"g": g, "y": 0.3 * rng.normal(size=130)[g] + noise})
        model = blr.fit_groups(t[:300], y="y", x=[], by="g", noise="independent")
        total = model.predict(t[300:], total_by=[]).iloc[0]
        covered.append(total.lower < t.y[300:].sum() < total.upper)
    assert 0.91 < np.mean(covered) < 0.995


def test_rows_that_groups_share_give_the_fit_of_whole_triangles(monkeypatch, x64):
    t = sales(150, 9).sample(frac=0.9, random_state=0).assign(year=lambda t: 2000 + t.day)
    t = t[(t.store > "s010") | (t.day == 0)]  # groups with fewer rows than varying columns
    X, ids = np.c_[np.ones(len(t)), t.region, t.year, t.price], t.store.factorize(sort=True)[0]
    summaries = blr.summarize_groups(X, t.units, ids, ids.max() + 1, weights=t.w)
    expected = blr.learn_pooled(summaries, varying=[True, False, False, True]).posterior

    monkeypatch.setattr(design, "CHUNK", 1)  # so that groups span chunks
    options = {"by": "store", "weights": "w", "varying": ["price", "intercept"]}
    fit = lambda rows: blr.fit_table(rows, "units ~ region + year + price", **options)
    for model in fit(t), fit(t[:300]).update(t[300:]):  # 300 rows are fewer than triangles
        assert model._data.groups.R.shape[1:] == (2, 4)
        weights = model.coefficients()
        assert_allclose(weights["mean"], np.ravel(expected.mean), 1e-6)
        assert_allclose(weights["std"], np.ravel(expected.std), 1e-6)


@pytest.mark.slow
def test_a_group_takes_memory_only_for_what_varies():
    rng, groups, d = np.random.default_rng(0), 20_000, 50
    t = pd.DataFrame(rng.normal(size=(3 * groups, d)), columns=[f"x{j}" for j in range(d)])
    t["g"] = np.arange(len(t)) % groups
    t["y"] = t.x0 + 2 * rng.normal(size=groups)[t.g] + rng.normal(size=len(t))
    tracemalloc.start()
    try:
        model = blr.fit_groups(t, y="y", x=list(t)[:d], by="g", varying="intercept").update(t[:99])
        model.predict(t, total_by=[])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * groups * d * d / 2  # half of a D × D array for each group
    assert len(pickle.dumps(model)) < 8 * groups * d * 3
    assert_allclose([model.sigma_y, model.prior.scale[0], model.prior.mean[1]], [1, 2, 1], 0.03)


def test_totals_cover():
    hits = []
    for seed in range(60):
        t = sales(20, 7, seed)
        model = blr.fit_table(
            t[t.day < 2],
            "units ~ price + I(day % 3 == 1)",
            by="store",
            varying=["intercept", "price"],
        )
        found = model.predict(t[t.day >= 2], 0.8, total_by="region")
        truth = t[t.day >= 2].groupby("region").units.sum()
        hits += list((found.lower < truth) & (truth < found.upper))
    assert 0.7 < np.mean(hits) < 0.92


def test_pooled_residuals_leave_one_out():
    t = sales(5, 4)
    model = blr.fit_table(t, "units ~ price", by="store", weights="w")
    top = blr.fit_groups(t, y="units", x="price", by="store", weights="w")
    X, y = np.c_[np.ones(20), t.price], t.units.to_numpy()
    V = X @ top.prior.cov @ X.T * (t.store.to_numpy()[:, None] == t.store.to_numpy())
    P = np.linalg.inv(V + np.diag(top.sigma_y**2 / t.w))
    P -= P @ X @ np.linalg.solve(X.T @ P @ X, X.T @ P)
    expected = y - P @ y / P.diagonal(), P.diagonal() ** -0.5
    assert_allclose(model.residuals(t)[["mean", "std"]].T, expected, 1e-6)


def test_groups_alone_are_each_their_own_fit():
    t = sales()
    t = t[(t.store != "s001") | (t["shift"] != "a")]  # this store lacks the reference level
    with pytest.warns(UserWarning, match="In 1 groups"):
        model = blr.fit_table(t, "units ~ price + shift", by="store", pool=False, prior="flat")
    found, variances = model.coefficients().set_index(["store", "term"]), []
    for (store, rows), sigma in zip(t.groupby("store"), model.sigma_y):
        theirs = smf.ols("units ~ price + shift", rows).fit()
        expected = theirs.params.price, theirs.bse.price, theirs.df_resid
        assert_allclose(found.loc[store, "price"][["mean", "scale", "dof"]], expected, 1e-9)
        assert_allclose(
            model.predict(rows)[["lower", "upper"]],
            theirs.get_prediction().conf_int(obs=True),
            1e-9,
        )
        variances.append(2 * len(rows) * sigma**2 * theirs.df_resid / (theirs.df_resid - 2))
    assert found["mean"].isna().sum() == 3
    assert_allclose(model.predict(t, total_by=[])["std"], sum(variances) ** 0.5)
    with pytest.warns(RuntimeWarning, match="not fitted"):
        assert model.predict(t.assign(store="new"))["mean"].isna().all()


def test_a_group_of_one_row_spoils_no_other():
    t = sales()
    whole = pd.concat([t, t[:1].assign(store="t")])
    with pytest.warns(RuntimeWarning, match="IMPROPER in 1 of 9"):
        model = blr.fit_table(whole, "units ~ price", by="store", pool=False)
    expected = blr.fit_table(t, "units ~ price", by="store", pool=False)
    same(model.predict(t), expected.predict(t), 1e-3)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("options", [{"varying": "intercept"}, {"pool": False, "prior": "flat"}])
def test_update_takes_new_groups(library, options, tmp_path):
    t, convert = sales(), LIBRARIES[library]
    old = (t.day < 6) & ~t.store.isin(["s000", "s004"])
    fit = lambda rows: blr.fit_table(
        convert(rows.astype({"store": "category"})),
        "units ~ price + shift",
        by=["region", "store"],
        **options,
    )
    blr.save(tmp_path / "model", fit(t[old]))
    first, whole = blr.load(tmp_path / "model"), fit(t)
    for rows in t[~old], convert(t[~old]):
        model = pickle.loads(pickle.dumps(first.update(rows)))
        same(model.coefficients(), whole.coefficients(), 1e-5)
        assert_allclose(column(blr.compare({"a": model, "b": whole}), "probability"), 0.5, 1e-5)
    assert len(first.labels) == 6


def test_pooled_dependent_columns():
    t = sales().assign(cents=lambda t: 100 * t.price)
    with pytest.warns(UserWarning, match="'cents' is a combination of 'price'"):
        model = blr.fit_table(t, "units ~ price + cents + w", by="store")
    plain = blr.fit_table(t, "units ~ price + w", by="store")
    same(model.predict(t, total_by="day"), plain.predict(t, total_by="day"), 1e-5)
    assert list(model.population()["mean"].isna()) == [False, True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "store", "prior": "learned"}, "pool=False"),
        ({"by": "region"}, "three groups.*pool=False"),
        ({"by": "store", "varying": "prise"}, "Did you mean 'price'"),
        ({"varying": "price"}, "pooled groups"),
        ({"prior": {"price": 1}}, "mean and an SD"),
        ({"sigma_y": 0}, "positive"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(ValueError, match=message):
        blr.fit_table(sales(), "units ~ price", **options)


def test_a_rolling_window_is_that_of_statsmodels():
    t = sales(3, 40).sample(frac=1, random_state=0)
    path = blr.rolling_table(t, "units ~ price", order="day", window=7, by="store")
    found = path.coefficients().query("term == 'price'").set_index(t.index)
    for _, rows in t.sort_values("day").groupby("store"):
        theirs = RollingOLS.from_formula("units ~ price", rows, window=7).fit()
        expected = theirs.params.price[6:], theirs.bse.price[6:]
        assert_allclose(found.loc[rows.index[6:], ["mean", "scale"]].T, expected, 1e-8)
    same(pickle.loads(pickle.dumps(path)).forecasts(), path.forecasts())


def irregular(seed=0):
    t = sales(3, 30, seed)
    hours = np.random.default_rng(seed).integers(0, 40, len(t)) * 12
    return t.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"))


@pytest.mark.accuracy
@pytest.mark.parametrize("memory", [{}, {"window": "6d"}, {"halflife": pd.Timedelta(days=4)}])
def test_rolling_forecasts_come_from_earlier_times(memory):
    t = irregular()
    options = {"order": "time", "by": "store", "weights": "w", **memory}
    found = blr.rolling_table(t, "units ~ price", **options).forecasts(0.9)
    for i, row in t.iterrows():
        past = t[(t.store == row.store) & (t.time < row.time)]
        age = (past.time.max() - past.time).dt.total_seconds() / 86400
        share = 0.5 ** (age / 4) if "halflife" in memory else 1.0 * (age < (6 if memory else 99))
        if (dof := share.sum() - 2) <= 0:
            assert found.status[i] == blr.Status.IMPROPER and np.isnan(found["mean"][i])
            continue
        root, x = np.sqrt(share * past.w).to_numpy(), np.array([1, row.price])
        X = root[:, None] * np.c_[np.ones(len(past)), past.price]
        w, (rss,), *_ = np.linalg.lstsq(X, root * past.units)
        scale = np.sqrt(rss / dof * (1 / row.w + x @ np.linalg.solve(X.T @ X, x)))
        assert_allclose(found.upper[i], stats.t.ppf(0.95, dof, x @ w, scale), 1e-7)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "options",
    [
        {"window": 15},
        {"halflife": 9.5, "prior": {"price": (-1, 0.5)}, "sigma_y": 1},
        {"window": "9D"},
    ],
)
def test_later_rows_change_no_forecast(library, options):
    t = irregular()
    early = t.time < "2024-01-14"
    t.loc[~early, ["shift", "price"]] = "0 hours", 1e9
    fit = lambda rows: blr.rolling_table(
        LIBRARIES[library](rows), "units ~ price + shift", order="time", by="store", **options
    ).forecasts()
    whole, part = fit(t), fit(t[early])
    assert np.isfinite(column(part, "mean")).sum() > 30
    for name in "mean", "upper", "status":
        assert_allclose(column(whole, name)[early], column(part, name), 1e-7)


def test_rolling_rows_with_gaps():
    t = sales(1, 30).astype({"day": float})
    t.loc[10, "price"] = t.loc[29, "units"] = t.loc[5, "day"] = np.nan
    with pytest.warns(UserWarning, match="Dropped 3"):
        path = blr.rolling_table(t, "units ~ price", order="day", window=8, missing="drop")
    found = path.forecasts()["mean"]
    assert list(found.index[found.isna()]) == [0, 1, 2, 5, 10] and len(path.coefficients()) == 58
    for row in 15, 29:
        fit = smf.ols("units ~ price", t[row - 8 : row]).fit()
        assert_allclose(found[row], fit.predict(t[row : row + 1]).item())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("price", {"prior": "learned"}, "look ahead"),
        ("price", {"prior": {"price": (0, 1)}}, "needs sigma_y"),
        ("shift", {"prior": {"intercept": (0, 1)}, "sigma_y": 1}, "levels="),
        ("bs(price, df=4)", {}, "look ahead"),
        ("I(center(price)**2)", {}, "look ahead"),
        ("price", {"window": 3, "halflife": 3}, "at most one"),
        ("price", {"window": "30"}, "duration"),
        ("price", {"order": "shift"}, "'shift' holds text"),
        ("price", {"window": 0}, "window"),
        ("price", {"halflife": -1}, "halflife"),
        ("price", {"window": "3D", "order": "day"}, "'day'.*number of rows"),
    ],
)
def test_rolling_refuses(formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        blr.rolling_table(irregular(), f"units ~ {formula}", **{"order": "time"} | options)
