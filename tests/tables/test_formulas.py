"""`fit_table` for one regression: formulas, priors, questions, bad input and storage."""

import datetime
import json
import pickle

import formulaic
import matplotlib.pyplot as plt
import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import jaxblr as blr
import jaxblr.plot
from jaxblr._tables import design

from ..optional import pl, with_polars

LIBRARIES = {"pandas": lambda t: t, "arrow": pa.Table.from_pandas}
LIBRARIES |= with_polars(lambda: {"polars": pl.from_pandas})
WAGE = "np.log(wage) ~ education + bs(experience, df=5) + gender * union"


def wages(n=200, seed=0):
    rng = np.random.default_rng(seed)
    t = pd.DataFrame({"education": rng.integers(8, 19, n), "experience": rng.uniform(0, 40, n)})
    t["gender"], t["union"] = rng.choice(["f", "m"], n), rng.choice(["no", "yes"], n)
    t["region"], t["year"] = rng.choice(list("nsew"), n), rng.integers(1990, 2021, n)
    t["w"] = rng.uniform(0.5, 3, n)
    gain = 0.3 * ((t.gender == "m") & (t.union == "yes"))
    t["wage"] = np.exp(0.1 * t.education + t.experience**0.5 / 9 + gain + rng.normal(0, 0.3, n))
    return t


def column(table, name):
    return nw.from_native(table)[name].to_numpy()


def same(a, b, tolerance=1e-9):
    a, b = (nw.from_native(t) for t in (a, b))
    assert a.columns == b.columns
    for name, dtype in a.schema.items():
        if dtype.is_float():
            assert_allclose(a[name].to_numpy(), b[name].to_numpy(), tolerance, 1e-12, err_msg=name)
        else:
            assert a[name].to_list() == b[name].to_list()


@pytest.mark.parametrize(
    "formula",
    [
        WAGE,
        "wage ~ 1",
        "wage ~ 0 + region + region:education",
        "wage ~ region * gender * center(education) + I(experience**2 / 100)",
        "wage ~ C(region, contr.sum) + C(union, Treatment('yes')) + poly(experience, 3)",
        "wage ~ C(region, contr.helmert):gender + scale(np.sqrt(experience)) + {education % 3}",
        "wage ~ cr(experience, df=4, constraints='center') + gender:poly(education, 2, raw=True)",
        "wage ~ bs(experience, df=5, include_intercept=True) + C(education // 4)",
        "wage ~ (gender + union + education)**2 + C(region, levels=['w', 's', 'e', 'n'])",
    ],
)
def test_the_columns_are_those_of_formulaic(formula):
    table = wages()
    y, X = formulaic.model_matrix(formula, table)
    model = blr.fit_table(table, formula, prior="flat")
    assert model.terms == [name.replace("Intercept", "intercept") for name in X.columns]
    weights = np.linalg.lstsq(X, y)[0][:, 0]
    assert_allclose(model.coefficients()["mean"], weights, 1e-8, 1e-10)
    assert_allclose(model.predict(table[5:8])["mean"], (X @ weights)[5:8], 1e-9)


@pytest.mark.accuracy
@pytest.mark.parametrize("weights", [None, "w"])
def test_a_flat_prior_is_least_squares(weights):
    table, formula = wages(), "np.log(wage) ~ education + gender * union + experience"
    w = table.w if weights else np.ones(len(table))
    theirs = smf.wls(formula, table, weights=w).fit()
    model = blr.fit_table(table, formula, prior="flat", weights=weights)
    names = [name.replace("intercept", "Intercept") for name in model.terms]
    found, ends = model.coefficients(0.9), theirs.conf_int(0.1).loc[names]
    assert_allclose(found[["mean", "scale"]].T, [theirs.params[names], theirs.bse[names]], 1e-10)
    assert_allclose(found[["lower", "upper"]], ends, 1e-9)
    assert (found.dof == theirs.df_resid).all() and model.status is blr.Status.OK
    assert_allclose(model.sigma_y, theirs.scale**0.5)
    expected = theirs.get_prediction(table, weights=w).conf_int(obs=True)
    assert_allclose(model.predict(table)[["lower", "upper"]], expected, 1e-9)

    test = theirs.t_test(np.isin(theirs.params.index, ["gender[T.m]", "union[T.yes]"]) * 2.0)
    found = model.contrast({"gender": 2, "union[T.yes]": 2}).iloc[0]
    assert_allclose(found[["lower", "upper"]], test.conf_int()[0], 1e-9)
    assert_allclose(found.prob_positive, stats.t.cdf(test.tvalue, theirs.df_resid).item())
    if not weights:
        influence, found = smf.ols(formula, table).fit().get_influence(), model.residuals(table)
        assert_allclose(found.z, influence.resid_studentized_internal, 1e-8)
        assert_allclose(found.leverage, influence.hat_matrix_diag, 1e-9)
        assert_allclose(np.log(table.wage) - found["mean"], influence.resid_press, 1e-8)


def dense_evidence(X, y, w, cov, sigma):
    """With a flat first column, from the Gaussian of y."""
    V = X[:, 1:] @ cov @ X[:, 1:].T + np.diag(sigma**2 / w)
    precision = np.linalg.solve(V, X[:, 0])
    level, weight = precision @ y / precision.sum(), precision.sum()
    return stats.multivariate_normal.logpdf(y - level, cov=V) + np.log(2 * np.pi / weight) / 2


@pytest.mark.accuracy
@pytest.mark.parametrize("prior", ["weak", "learned"])
@pytest.mark.parametrize("sigma_y", [None, 0.4])
def test_the_evidence_is_integrated(prior, sigma_y):
    t = wages(12)
    X, y, w = np.c_[np.ones(12), t.education, t.experience], np.log(t.wage.values), t.w.values
    moments = np.cov(np.c_[X[:, 1:], y].T, aweights=w, ddof=0)
    model = blr.fit_table(
        t, "log(wage) ~ education + experience", prior=prior, sigma_y=sigma_y, weights="w"
    )
    logs = np.linspace(-6, 4, 41)  # of the noise's variance
    if prior == "weak":  # the likelihood at the best slopes, less half of log n for each
        rest = y - X[:, 1:] @ np.linalg.lstsq(X * w[:, None] ** 0.5, y * w**0.5)[0][1:]
        at = lambda sigma: np.exp(dense_evidence(X, rest, w, np.zeros((2, 2)), sigma)) / 11
    else:
        unit = np.diag(1 / moments.diagonal()[:2]) * 11 / (2 * w.sum())  # a signal-to-noise of 1
        r = np.tan(angles := (np.arange(60) + 0.5) / 60 * np.pi / 2)
        each = lambda sigma: [dense_evidence(X, y, w, unit * (a * sigma) ** 2, sigma) for a in r]
        at = lambda sigma: np.exp(each(sigma)).sum() / len(angles)
    total = at(sigma_y) if sigma_y else integrate.trapezoid([at(np.exp(a / 2)) for a in logs], logs)
    assert_allclose(model.log_evidence, np.log(total), atol=2e-3)


def test_a_dict_gives_some_terms_their_own_prior():
    t = wages(30)
    prior = {"education": (0.2, 0.01), "intercept": (1, 0), "region": (0, 0.1)}
    model = blr.fit_table(t, "wage ~ education + region + experience", prior=prior, sigma_y=2)
    X = np.asarray(formulaic.model_matrix("education + region + experience", t))[:, 1:]
    mean, precision = (
        np.array([0.2, 0, 0, 0, 0]),
        np.diag([0.01, 0.1, 0.1, 0.1, np.inf] ** np.array(-2)),
    )
    cov = np.linalg.inv(precision + X.T @ X / 4)
    found = model.coefficients()
    assert_allclose(found["mean"], [1, *mean + cov @ X.T @ (t.wage - 1 - X @ mean) / 4], 1e-9)
    assert_allclose(found["std"], [0, *cov.diagonal() ** 0.5], 1e-9)


@pytest.mark.parametrize("prior", ["weak", "flat", "learned"])
def test_dependent_columns_are_named_and_predictions_hold(prior):
    t = wages().assign(since=lambda t: t.year - 1989.9, one=0.1)
    plain = blr.fit_table(t, "wage ~ education + year", prior=prior)
    with pytest.warns(UserWarning, match="'since' is a combination of 'intercept', 'year'.*'one'"):
        model = blr.fit_table(t, "wage ~ education + year + since + one", prior=prior)
    same(model.predict(t), plain.predict(t), 0.05 if prior == "learned" else 1e-7)
    found, beyond = model.coefficients().set_index("term"), t.assign(since=-50)
    assert_allclose(found["mean"].education, plain.coefficients()["mean"][1], 0.02)
    if prior != "learned":
        assert list(found.status) == [2, 0, 2, 2, 2] and found["mean"].isna().sum() == 4
        with pytest.warns(RuntimeWarning, match="200 answers are NaN"):
            assert model.predict(beyond)["mean"].isna().all()
    else:
        assert (model.predict(beyond).latent_std > 5 * model.predict(t).latent_std).all()


@pytest.mark.parametrize("library", LIBRARIES)
def test_tables_come_back_in_kind_and_survive_storage(library, tmp_path):
    clean = wages()
    table = LIBRARIES[library](clean[clean.columns[::-1]].astype({"union": "category"}))
    formula = (
        f"{WAGE} + poly(year, 2) + cc(w, df=3, lower_bound=0, upper_bound=3, constraints='center')"
    )
    model, expected = blr.fit_table(table, formula), blr.fit_table(clean, formula)
    blr.save(tmp_path / "model", model)
    for found in model, blr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert type(found.coefficients()) is type(found.predict(table)) is type(table)
        same(found.coefficients(), expected.coefficients())
        same(found.predict(table), expected.predict(clean))
        same(found.residuals(table), expected.residuals(clean))
        same(found.update(clean).coefficients(), expected.update(clean).coefficients())
        assert repr(found) == repr(expected)
    assert len(blr.fit_table(table, "wage ~ 1").predict(table)) == len(clean)


def test_a_damaged_model_is_refused(tmp_path):
    blr.save(tmp_path / "model.npz", blr.fit_table(wages(), WAGE, by="region", pool=False))
    with np.load(tmp_path / "model.npz") as file:
        arrays = dict(file)
    header = json.loads(str(arrays["header"]))
    present = [name for name, value in header["result"].items() if value is not None]
    present.remove("suggestions")  # they are optional
    formulas = "wage ~ education", f"{WAGE} + (1 | region)"
    for change in [{name: None} for name in present] + [{"formula": text} for text in formulas]:
        text = json.dumps(header | {"result": header["result"] | change})
        np.savez(tmp_path / "other.npz", **arrays | {"header": text})
        with pytest.raises(ValueError, match="damaged"):
            blr.load(tmp_path / "other.npz")


@pytest.mark.parametrize(
    "options", [{}, {"by": "region", "pool": False}, {"by": "region", "noise": "independent"}]
)
def test_a_model_with_a_shortened_array_is_refused(options, tmp_path):
    blr.save(tmp_path / "model.npz", blr.fit_table(wages(), "wage ~ education", **options))
    with np.load(tmp_path / "model.npz") as file:
        arrays = dict(file)
    for name in (name for name, array in arrays.items() if array.ndim and array.size):
        np.savez(tmp_path / "other.npz", **arrays | {name: arrays[name][:-1]})
        with pytest.raises(ValueError, match="damaged"):
            blr.load(tmp_path / "other.npz")


def test_dates_count_days_in_any_unit():
    days = np.arange(30)
    stamps = np.datetime64("2024-02-01") + days.astype("timedelta64[D]")
    y = 2 * days + np.cos(days)
    expected = blr.fit_table(pd.DataFrame({"t": days + 19754, "y": y}), "y ~ t")
    tables = [pd.DataFrame({"t": stamps.astype(f"M8[{u}]"), "y": y}) for u in ("s", "us", "ns")]
    tables += [pd.DataFrame({"t": stamps.astype(datetime.date), "y": y})]
    tables += with_polars(lambda: [pl.DataFrame({"t": stamps, "y": y})])
    tables += [pa.table({"t": stamps, "y": y})]
    for table in tables:
        model = blr.fit_table(table, "y ~ t")
        same(model.coefficients(), expected.coefficients())
        same(model.predict(tables[1]), model.predict(tables[-2]))
    with pytest.raises(TypeError, match=r"'t'.*fitted on dates"):
        model.predict(pd.DataFrame({"t": days}))
    hours = pd.DataFrame({"t": pd.to_timedelta(24 * (days + 19754), "h"), "y": y})
    same(blr.fit_table(hours, "y ~ t").coefficients(), expected.coefficients())


def test_odd_names_work_in_backticks():
    t = wages()
    names = {"wage": "pay ($)", "education": "class", "experience": "a b", "year": "a_b"}
    odd = t.rename(columns=names | {"gender": "~__import__('os')|"})
    model = blr.fit_table(
        odd, "log(`pay ($)`) ~ I(`class`**2) + I(`a b`/a_b) + `~__import__('os')|`"
    )
    expected = blr.fit_table(t, "log(wage) ~ I(education**2) + I(experience/year) + gender")
    assert model.terms[1:] == ["I(`class` ** 2)", "I(`a b` / a_b)", "~__import__('os')|[T.m]"]
    same(model.predict(odd), expected.predict(t))


@pytest.mark.parametrize(
    "term",
    [
        "open('{}', 'w')",
        "I(np.save('{}', education))",
        "I(education.to_csv('{}'))",
        "{{__import__('pathlib').Path('{}').touch()}}",
        "bs(education, df=open('{}', 'w'))",
        "C(region, (lambda: open('{}', 'w'))())",
        "I([open('{}', 'w') for _ in education])",
        "center(education, _state={{}})",
        "np.log(education, experience)",
    ],
)
def test_a_formula_runs_no_code(term, tmp_path):
    for formula in "wage ~ " + term, term + " ~ education":
        with pytest.raises(ValueError, match=r"not allowed|written out|options|stand alone"):
            blr.fit_table(wages(), formula.format(tmp_path / "x"))
    assert not list(tmp_path.iterdir())


def test_a_stored_formula_runs_no_code(tmp_path):
    function, (record,) = pickle.dispatch_table[blr.TableFit](blr.fit_table(wages(), "wage ~ w"))
    with pytest.raises(ValueError, match="not allowed"):
        function(record | {"formula": f"wage ~ open('{tmp_path}/x', 'w')"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("wage ~ educaton", {}, "no column 'educaton'. Did you mean 'education'"),
        ("wage ~ w", {"w": lambda t: t.w.where(t.index != 7)}, "'w' is missing.*7.*drop"),
        ("wage ~ log(education - 8)", {}, r"position \d+, where column 'education' is 8"),
        ("wage ~ w", {"w": np.inf}, "column 'w' is inf"),
        (
            "wage ~ note",
            {"note": lambda t: "no. " + t.w.astype(str)},
            "'note' has 2,000 levels.*by=",
        ),
        ("wage ~ w**2", {}, r"Write I\(w\*\*2\)"),
        ("wage ~ w | region", {}, "parentheses of its own"),
        ("wage ~ w +* (", {}, "cannot be read"),
        ("wage + w", {}, "needs one '~'"),
        ("wage ~ I(9**9**9**9 * w)", {}, "NaN or infinite"),
        ("wage ~ intercept", {"intercept": 2}, "Two columns"),
        ("wage ~ C(region, levels=['n', 's'])", {}, r"new levels \['e', 'w'\]"),
        ("region ~ w", {}, "'region' must hold numbers"),
    ],
)
def test_bad_input_names_its_cause(formula, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        blr.fit_table(wages(2000).assign(**change), formula)


def test_new_rows_that_cannot_be_predicted():
    t = wages()
    model = blr.fit_table(t, WAGE)
    with pytest.raises(ValueError, match=r"'gender' has the new levels \['x'\].*levels="):
        model.predict(t.assign(gender="x"))
    with pytest.raises(ValueError, match=r"bs\(experience.*extrapolation="):
        model.predict(t.assign(experience=99))
    gaps = t.assign(union=t.union.where(t.index % 2 == 0)).set_index(t.index[::-1])
    found = model.predict(gaps, missing="keep")
    assert found.index.equals(gaps.index) and found[1::2].isna().all(axis=None)
    same(found[::2], model.predict(t[::2]))
    with pytest.warns(UserWarning, match="Dropped 100"):
        dropped = blr.fit_table(gaps, WAGE, missing="drop")
    same(dropped.coefficients(), blr.fit_table(t[::2], WAGE).coefficients())
    for other in t.assign(wage=1), t.assign(education=t.education[::-1].to_numpy()):
        with pytest.warns(UserWarning, match="not the table"):
            model.residuals(other)


def test_update_keeps_the_knots():
    t = wages(300)
    formula = "wage ~ bs(experience, df=4, lower_bound=0, upper_bound=40) + region"
    first = blr.fit_table(t[:100], formula, prior="flat")
    knot = float(t.experience[:100].median())
    whole = blr.fit_table(t, formula.replace("df=4", f"knots=[{knot}]"), prior="flat")
    same(first.update(t[100:200]).update(t[200:]).predict(t), whole.predict(t))
    same(first.predict(t), blr.fit_table(t[:100], formula, prior="flat").predict(t))


def test_a_sum_of_columns_is_only_dependent():
    t = wages().assign(both=lambda t: t.w + t.experience)
    with pytest.warns(UserWarning, match="'both' is a combination"):
        assert blr.fit_table(t, "wage ~ w + experience + both").status is blr.Status.OK


def test_a_comparison_uses_the_precision_of_its_column():
    t = wages().assign(p=np.resize([0.1, 0.2, 0.3], 200))
    same(*(blr.fit_table(t.astype({"p": d}), "wage ~ I(p > 0.2)").coefficients() for d in "fd"))


def test_chunks_change_nothing(monkeypatch):
    t, formula = wages(5000), "wage ~ gender + poly(year, 2) + bs(experience, df=4)"
    fits = lambda: [blr.fit_table(t, formula, by=by, pool=False) for by in (None, "region")]
    expected = fits()
    monkeypatch.setattr(design, "CHUNK", 1)
    for found, model in zip(fits(), expected):
        same(found.coefficients(), model.coefficients(), 1e-8)
        same(found.residuals(t), model.residuals(t), 1e-7)
    monkeypatch.setattr(design, "_MAX_SAMPLE", 1000)
    found, model = fits()[0].coefficients(), expected[0].coefficients()
    assert_allclose(found["std"], model["std"], 0.02)


def test_compare_prefers_the_true_model_and_refuses_the_incomparable():
    t = wages(600)
    fit = lambda right, table=t, left="log(wage)", **more: blr.fit_table(
        table, f"{left} ~ {right}", **more
    )
    true = "education + sqrt(experience) + gender * union"
    models = {"less": fit(true.replace("*", "+")), "true": fit(true, t[::-1])}
    found = blr.compare(models | {"more": fit(true + " + region")})
    assert list(found.name) == ["less", "true", "more"] and found.probability[1] > 0.99
    assert_allclose(found.probability.sum(), 1)
    flat = {"a": fit("year", prior="flat"), "b": fit("center(year)", prior="flat")}
    assert_allclose(blr.compare(flat).probability, 0.5)
    for other, message in [
        (fit(true, t[1:]), "600 and 599 rows"),
        (fit(true, left="wage"), "responses differ"),
        (fit(true, weights="w"), "weights differ"),
        (fit(true + " + year", prior="flat"), "flat columns differ"),
        (fit("0 + education"), "flat columns differ"),
        (fit(true, by="region", pool=False), "flat columns differ"),
        (fit(true, sigma_y=0.3), "noise"),
    ]:
        with pytest.raises(ValueError, match=message):
            blr.compare({"a": models["true"], "b": other})


def test_printing_and_plots():
    t = wages().rename(columns={"union": "<b>" + "long" * 20})
    model = blr.fit_table(t, WAGE.replace("union", f"`{t.columns[3]}`"))
    assert max(map(len, repr(model).splitlines())) <= 80 and "education" in repr(model)
    assert "&lt;b&gt;" in model._repr_html_() and "<b>" not in model._repr_html_()
    _, (left, right) = plt.subplots(1, 2)
    blr.plot.coefficients(model, ax=left)
    assert [text.get_text() for text in left.get_yticklabels()] == model.terms
    points = blr.plot.residuals(model, t, ax=right).collections[0].get_offsets()
    assert_array_equal(points, model.residuals(t)[["mean", "z"]])
    plt.close()
