"""By default `fit_table` is least squares, says what is open, and can compare its models."""

import formulaic
import narwhals as nw
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit

import jaxblr as blr
from jaxblr._tables import dependence, variances
from jaxblr._tables.compare import _log_odds

from .test_formulas import LIBRARIES, column, same, wages
from .test_table_groups import sales

pytestmark = pytest.mark.filterwarnings("ignore:Column .* So those weights are NaN")


def is_least_squares(found, sigma_y, formula, rows):
    theirs = smf.ols(formula, rows).fit()
    assert_allclose(found[["lower", "upper"]], theirs.conf_int(), 1e-7)
    assert_allclose(sigma_y, theirs.scale**0.5, 1e-7)
    assert (found.dof == theirs.df_resid).all() and not found.status.any()


def test_three_rows():
    t = pd.DataFrame({"x": [1, 2, 3], "y": [1.1, 1.9, 3.2]})
    model = blr.fit_table(t, "y ~ x")
    is_least_squares(model.coefficients(), model.sigma_y, "y ~ x", t)


def test_each_group_is_least_squares_on_its_own_scale_after_any_update():
    rng, g = np.random.default_rng(0), np.arange(48) // 12
    t = pd.DataFrame({"g": g, "x": rng.uniform(1, 2, 48) * 1e4 ** (2.0 - g)})
    t["y"] = 30 * t.x / 1e4 ** (2.0 - g) + rng.normal(size=48) / 10.0**g
    model = blr.fit_table(t[:18], "y ~ x", by="g", pool=False).update(t[18:])
    for (key, found), sigma_y in zip(model.coefficients().groupby("g"), model.sigma_y):
        is_least_squares(found, sigma_y, "y ~ x", t[t.g == key])


@pytest.mark.accuracy
def test_a_huge_offset_in_y_costs_no_digits(tmp_path):
    i = np.arange(1000.0)
    t = pd.DataFrame({"i": i, "y": 1.7e9 + i + np.random.default_rng(0).normal(0, 1e-4, 1000)})
    theirs = smf.ols("I(y - 1.7e9 - i) ~ i", t).fit()  # these subtractions are exact
    blr.save(tmp_path / "model", blr.fit_table(t[:600], "y ~ i"))
    for model in blr.fit_table(t, "y ~ i"), blr.load(tmp_path / "model").update(t[600:]):
        assert_allclose(model.sigma_y, theirs.scale**0.5, 1e-7)
        error = model.coefficients()["mean"] - [1.7e9, 1] - theirs.params.to_numpy()
        assert (abs(error) < 0.05 * theirs.bse.to_numpy()).all() and model.status == blr.Status.OK
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        blr.fit_table(t.assign(y=1.7e9 + i / 3), "y ~ i")


def test_a_huge_offset_hides_no_row_that_is_open():
    """The second new row lies 1e-5 off the line through the two fitted ones."""
    table = pd.DataFrame({"t": [1e4, 1e4 + 1], "x": [-1.0, 1.0], "y": [0.0, 1.0]})
    with pytest.warns(Warning):
        model = blr.fit_table(table, "y ~ t + x", prior="flat", sigma_y=1)
        means = model.predict(pd.DataFrame({"t": 1e4 + 0.5, "x": [0, 1e-5]}))["mean"]
    assert_allclose(means, [0.5, np.nan])


def test_an_update_determines_what_the_first_table_left_open():
    t = pd.DataFrame({"promo": 1.0 * (np.arange(70) >= 60)})
    t["y"] = 100 + 50 * t.promo + np.random.default_rng(1).normal(size=70)
    with pytest.warns(UserWarning, match="'promo' is 0"):
        model = blr.fit_table(t[:60], "y ~ promo").update(t[60:])
    is_least_squares(model.coefficients(), model.sigma_y, "y ~ promo", t)


@pytest.mark.parametrize("own, offset", [(0, 1e9), (1e-4, 2e8)])
def test_a_huge_offset_hides_no_weight_that_is_open(own, offset):
    """c is a combination of t and b, so none of the three weights is determined."""
    a, b, y = np.random.default_rng(0).normal(size=(3, 20))
    b = a + own * b if own else b
    t = pd.DataFrame({"t": a + offset, "b": b, "c": a + 2 * b, "z": np.cos(np.arange(20)), "y": y})
    with pytest.warns((UserWarning, RuntimeWarning), match="is a combination"):
        found = blr.fit_table(t, "y ~ t + b + c + z").coefficients()
    assert list(found["mean"].isna()) == [True] * 4 + [False]


def test_a_saturated_fit_has_means_and_no_confidence():
    t = pd.DataFrame({"g": [0, 0, 1, 2, 2, 2], "x": [1, 3, 1, 1, 2, 3], "y": [2, 8, 5, 1, 2, 4]})
    with pytest.warns(RuntimeWarning, match="(?s)IMPROPER in 2 of 3.*infinite intervals"):
        model = blr.fit_table(t, "y ~ x", by="g", pool=False)
    assert_allclose(model.coefficients()["mean"], [-1, 3, np.nan, np.nan, -2 / 3, 1.5])
    found = model.predict(t)
    assert_allclose(found["mean"][:3], t.y[:3])
    assert list(np.isinf(found.upper)) == list(t.g < 2) and np.isnan(model.sigma_y[:2]).all()


@pytest.mark.filterwarnings("ignore:In .* groups the rows leave", "ignore:IMPROPER.* answers")
@pytest.mark.parametrize(
    "terms", ["C(a) * C(b)", "C(a, Sum) * C(b, Poly)", "0 + C(a):C(b)", "C(a, Helmert) / C(b)"]
)
def test_cells_with_rows_get_their_means_and_empty_ones_nothing(terms):
    rng = np.random.default_rng(0)
    grid = pd.MultiIndex.from_product([range(2), range(3), range(3)], names=list("gab"))
    for empty in ([0, 4], [0, 1, 5], [2, 4, 8], [3, 7]):
        t = grid.to_frame(index=False).loc[np.arange(18).repeat(3)]
        t = t[~(3 * t.a + t.b).isin(empty) & (t.index != 15)]
        t["y"] = rng.normal(size=len(t))
        for by, keys in (None, ["a", "b"]), ("g", ["g", "a", "b"]):
            found = blr.fit_table(t, f"y ~ {terms}", by=by, pool=False).predict(
                pd.DataFrame(index=grid)
            )
            cells = t.groupby(keys).y.mean().rename("y")
            assert_allclose(found["mean"], found.join(cells, on=keys).y, atol=1e-12)
            assert (found["mean"].isna() == found.upper.isna()).all()


def test_a_spline_with_knots_at_its_ends():
    t = pd.DataFrame({"x": np.linspace(0, 10, 101).clip(2, 8)})
    t["y"] = np.sin(t.x) + np.random.default_rng(0).normal(0, 0.1, 101)
    found = blr.fit_table(t, "y ~ bs(x, df=8)").predict(t)
    X = np.asarray(formulaic.model_matrix("bs(x, df=8)", t))
    assert_allclose(found["mean"], X @ np.linalg.lstsq(X, t.y)[0], 1e-9)
    assert np.isfinite(found.upper).all()


def test_a_group_that_lacks_a_level_keeps_the_rest_under_a_dict():
    t = sales().query("store != 's001' or `shift` != 'a'")
    prior = {"price": (-1, 0.2)}
    with pytest.warns(UserWarning, match="In 1 groups"):
        model = blr.fit_table(t, "units ~ price + shift", by="store", pool=False, prior=prior)
    rows = t[t.store == "s001"]
    same(
        model.predict(rows),
        blr.fit_table(rows, "units ~ price + shift", prior=prior).predict(rows),
        1e-4,
    )


@given(seed=st.integers(0, 10**6), n=st.integers(1, 12), d=st.integers(1, 9))
def test_dependent_columns_are_those_that_add_no_rank(seed, n, d):
    rng = np.random.default_rng(seed)
    whole = rng.integers(-1, 2, (n, 4)) @ (rng.integers(-3, 4, (4, d)) * (rng.random((4, d)) < 0.4))
    X = whole * 10.0 ** rng.uniform(-30, 30, d)
    kept, null = dependence.find(X)
    ranks = [np.linalg.matrix_rank(whole[:, : j + 1]) for j in range(d)]
    assert list(kept) == list(np.diff(ranks, prepend=0) > 0)
    assert (null.diagonal() == ~kept).all()
    assert (abs(X @ null) <= 1e-12 * abs(X).max(0)).all()


def two_way(noise):
    rng = np.random.default_rng(0)
    t = pd.DataFrame({"plate": np.arange(144) // 6, "sample": np.arange(144) % 6})
    t["small"] = rng.normal(0, 0.85, 24)[t.plate] + rng.normal(0, noise, 144)
    return t.assign(y=t.small + rng.normal(0, 2, 6)[t["sample"]])


def log_odds(table, larger, smaller, **options):
    models = {formula: blr.fit_table(table, formula, **options) for formula in (smaller, larger)}
    return np.diff(blr.compare(models).log_evidence).item()


def test_the_fit_of_shared_terms_does_not_change_the_charge_for_new_ones():
    t, formulas = two_way(0.55), ("y ~ C(sample) + C(plate)", "y ~ C(sample)")
    odds = [log_odds(t.assign(y=t.y + size * t["sample"]), *formulas) for size in (0, 1e2, 1e5)]
    assert odds[0] > np.log(999)
    assert_allclose(odds, odds[0], 1e-6)


@pytest.mark.accuracy
def test_the_odds_are_the_fractional_bayes_factor():
    t = wages(9)

    def marginal(X, share):  # of the likelihood to a power, by quadrature over the noise
        rss, d = np.linalg.lstsq(X, t.wage)[1].item(), X.shape[1]
        at = lambda v: np.exp(-share * rss / 2 / v) * (2 * np.pi * v) ** ((d - 9 * share) / 2) / v
        return np.log(integrate.quad(at, 0, np.inf)[0]) - d / 2 * np.log(share)

    X = np.c_[np.ones(9), t.education, t.experience]
    larger, smaller = (marginal(Z, 1) - marginal(Z, 4 / 9) for Z in (X, X[:, :2]))
    found = log_odds(t, "wage ~ education + experience", "wage ~ education")
    assert_allclose(found, larger - smaller, 1e-6)


def test_a_third_model_changes_no_odds_against_the_best():
    t = wages()
    formulas = "education + sqrt(experience)", "education", "education + C(year)"
    models = {right: blr.fit_table(t, f"log(wage) ~ {right}") for right in formulas}
    three, two = blr.compare(models), blr.compare(dict(list(models.items())[:2]))
    assert_allclose(three.log_evidence[:2], two.log_evidence)


@pytest.mark.parametrize("options", [{}, {"by": "store", "varying": "intercept"}])
def test_a_useless_term_loses_and_a_real_one_wins(options):
    useless, real = [], []
    for seed in range(50):
        t = sales(10, 10, seed)
        models = {
            r: blr.fit_table(t, f"units ~ {r}", **options) for r in ("price", "price + w", "1")
        }
        evidence = blr.compare(models).log_evidence
        useless.append(evidence[1] > evidence[0])
        real.append(evidence[0] > evidence[2])
    assert np.mean(useless) <= 0.1 and np.mean(real) > 0.9


def test_a_pooled_model_beats_a_weight_for_each_group_on_its_own_data():
    t, wins = pd.DataFrame({"g": np.arange(180) // 10, "x": np.arange(180) % 10}), []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        t["y"] = rng.normal(0, 4, 18)[t.g] + rng.normal(2, 1, 18)[t.g] * t.x + rng.normal(0, 4, 180)
        pooled, fixed = blr.fit_table(t, "y ~ x", by="g"), blr.fit_table(t, "y ~ x * C(g)")
        wins.append(blr.compare({"pooled": pooled, "fixed": fixed}).probability[0] > 0.5)
    assert all(wins)


@pytest.mark.parametrize("rows", [34, 180])
def test_a_learned_prior_beats_many_weak_columns_on_its_own_data(rows):
    wins = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        t = pd.DataFrame(rng.normal(size=(rows, 30))).add_prefix("x")
        t["y"] = t @ rng.normal(0, 0.3, 30) + rng.normal(size=rows)
        models = {prior: blr.fit_table(t, "y ~ .", prior=prior) for prior in ("learned", "weak")}
        # `compare` refuses even a narrow win of the weak model, so the odds are read directly.
        wins.append(expit(_log_odds(models["learned"], models["weak"], False)) > 0.1)
    assert np.mean(wins) >= 0.9


@pytest.mark.parametrize("size", [6, 100])
def test_free_weights_never_win_for_being_free(size):
    rng = np.random.default_rng(0)
    t = pd.DataFrame(rng.normal(size=(180, 2)), columns=["x", "z"]).assign(g=np.arange(180) // 10)
    t["y"] = rng.normal(0, size, 18)[t.g] + t.x + rng.normal(size=180)
    pooled = blr.fit_table(t, "y ~ x", by="g", varying="intercept")
    for shrunk in pooled, blr.fit_table(t, "y ~ x + C(g)", prior="learned"):
        for formula in "y ~ x + C(g)", "y ~ x + z + C(g)":
            with pytest.raises(ValueError, match="'free' and 'shrunk' cannot be compared"):
                blr.compare({"shrunk": shrunk, "free": blr.fit_table(t, formula)})
    # A trend over the keys is no weight for each group.
    trend = t.assign(y=t.g + t.x + rng.normal(size=180))
    models = {
        "line": blr.fit_table(trend, "y ~ x + g"),
        "pooled": blr.fit_table(trend, "y ~ x", by="g"),
    }
    assert blr.compare(models).probability[0] > 0.99


@pytest.mark.parametrize("options", [{}, {"by": "g", "pool": False}])
def test_one_spare_row_cannot_judge_a_term(options):
    t = pd.DataFrame({"g": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3] * 2, "y": [1, 2.1, 3, 5, 7, 8.9]})
    t = t if options else t[:3]
    with pytest.raises(ValueError, match="'y ~ x' has only one row to spare"):
        log_odds(t, "y ~ x", "y ~ 1", **options)
    assert log_odds(t, "y ~ x", "y ~ 1", sigma_y=0.1, **options) > 10


def test_the_odds_of_pooled_models_ignore_units():
    t, formulas = sales(), ("units ~ price + w", "units ~ price")
    other = t.assign(units=1e6 * t.units - 5, w=t.w / 1e4 + 3)
    assert_allclose(*(log_odds(a, *formulas, by="store") for a in (t, other)), atol=1e-4)


def test_a_column_that_is_constant_within_groups_does_not_vary(tmp_path):
    t = sales().assign(both=lambda t: t.price * t.region)
    fit = lambda rows, **more: blr.fit_table(rows, "units ~ price * region", by="store", **more)
    expected = fit(t, varying=["intercept", "price"])
    same(fit(t).population(), expected.population())
    groups = blr.fit_groups(t, y="units", x=["price", "region", "both"], by="store")
    same(groups.predict(t), expected.predict(t), 1e-6)

    blr.save(tmp_path / "model", fit(t))
    moved = t.assign(region=1 - t.region)
    model = blr.load(tmp_path / "model").update(moved)
    same(model.population(), fit(pd.concat([t, moved])).population(), 1e-5)
    assert (model.population().between_std > 0).all()


def test_a_mean_for_each_kind_of_group():
    t = sales()
    cells, contrasts = (
        blr.fit_table(t, f"units ~ {r}C(region) + price", by="store") for r in ("0 + ", "")
    )
    assert np.isfinite(cells.population().between_std).all()
    assert_allclose(cells.predict(t)["mean"], contrasts.predict(t)["mean"], atol=0.3)


def test_one_group_with_large_values_hides_no_other():
    t = sales().assign(price=lambda t: t.price.where(t.store != "s003", 1e3 * t.price))
    assert np.isfinite(blr.fit_table(t, "units ~ price", by="store").population().between_std).all()


def test_a_column_that_one_group_has_does_not_vary():
    t = sales().assign(promo=lambda t: (t.store == "s003") & (t.day > 8))
    found = blr.fit_table(t, "units ~ price + promo", by="store").population()
    assert list(found.between_std > 0) == [True, True, False]


@pytest.mark.parametrize(
    ("terms", "varying"), [("diet + price", None), ("diet:price + price", "price")]
)
def test_terms_that_use_up_the_groups_raise(terms, varying):
    t = sales(3).assign(diet=lambda t: t.store)
    with pytest.raises(ValueError, match=r"diet.*use up the differences.*pool=False"):
        blr.fit_table(t, f"units ~ {terms}", by="store", varying=varying)


def test_two_visits_cannot_tell_the_noise_from_the_variances():
    t = sales(18, 3).assign(units=lambda t: t.units + t.day * np.resize([3, -1, 2], len(t)))
    two = t[t.day < 2]
    with pytest.warns(UserWarning, match="tell the noise.*`varying`"):
        model = blr.fit_table(two, "units ~ day", by="store")
    found = model.population()
    assert np.isnan(model.sigma_y) and found.between_std.isna().all()
    paired = stats.ttest_rel(two.units[two.day == 1], two.units[two.day == 0])
    assert_allclose(found[["lower", "upper"]].iloc[1], paired.confidence_interval(), atol=0.1)
    assert model.update(t[t.day == 2]).sigma_y > 0


@pytest.mark.parametrize(
    ("days", "marks", "diagonal", "learn_noise", "noise", "between"),
    [
        ([0, 9], "110", False, True, True, "110"),
        ([0, 9], "110", False, False, False, "000"),
        ([0, 9], "110", True, True, False, "000"),
        ([0, 9], "100", False, True, False, "000"),
        ([0, 4, 9], "110", False, True, False, "000"),
        ([0, 4, 9], "101", False, True, False, "001"),
        ([2000, 2001, 2002], "110", False, True, False, "000"),
    ],
)
def test_the_variances_that_a_design_leaves_open(
    days, marks, diagonal, learn_noise, noise, between
):
    X = np.array([[[1, day, g % 2] for day in days] for g in range(20)], float)
    flags = lambda text: np.array(list(text)) == "1"
    found = variances.left_open(X, X[0, :0], 20 * len(days), flags(marks), diagonal, learn_noise)
    assert found.noise == noise and list(found.between) == list(flags(between))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_weighted_fit_predicts_no_noise_without_weights(library):
    t = sales()
    full, bare = (LIBRARIES[library](rows) for rows in (t, t.drop(columns="w")))
    model = blr.fit_table(t, "units ~ price", weights="w")
    groups = blr.fit_groups(t, y="units", x="price", by="store", weights="w")
    for predict in model.predict, groups.predict, lambda t: model.predict(t, total_by="day"):
        with pytest.warns(UserWarning, match="no column 'w'"):
            found = predict(bare)
        for name in "mean", "latent_std":
            assert_allclose(column(found, name), column(predict(full), name))
        for name in "std", "lower", "upper":
            assert nw.from_native(found)[name].is_null().all()
