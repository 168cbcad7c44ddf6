"""ar1, sigma_formula and tails, against dense Gaussians, grids, simulations and nlme's numbers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, signal, special, stats

import jaxblr as blr
from jaxblr._learning.noise import student_sums

PLUG_IN = {"prior": "flat", "integrate": False}


def ar1(rng, phi, *shape):
    return signal.lfilter([1], [1, -phi], rng.normal(size=(*shape[:-1], shape[-1] + 50)))[..., 50:]


def series(n, phi, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return pd.DataFrame({"t": np.arange(n), "x": x, "y": 2 + x + ar1(rng, phi, n)})


def panel(groups=40, length=12, phi=0.6, share=0.8):
    """With gaps, and in no order."""
    rng, n = np.random.default_rng(0), groups * length
    g, t = np.divmod(np.arange(n), length)
    x, f = rng.normal(size=n), rng.choice(list("abc"), n)
    noise = ar1(rng, phi, groups, length).ravel() * np.exp(0.3 * x + (f == "b"))
    y = 1e3 + x + 2 * rng.normal(size=groups)[g] + rng.normal(size=length)[t] + noise
    columns = {"g": g, "t": t, "x": x, "f": f, "y": y, "w": rng.uniform(0.5, 2, n)}
    rows = pd.DataFrame(columns | {"clock": t + rng.uniform(0, 0.9, n)})
    return rows.iloc[rng.permutation(n)[: int(share * n)]].reset_index(drop=True)


def estimates(model):
    table = model.variances()
    return dict(zip(table.group + " " + table.term.fillna(""), table.estimate))


def numbers(table):
    return table[["mean", "std", "lower", "upper"]].to_numpy()


def reml(V, X, y):
    L = np.linalg.cholesky(V)
    R = np.linalg.qr(np.linalg.solve(L, np.column_stack([X, y])), mode="r")
    volume = np.log(L.diagonal()).sum() + np.log(abs(R.diagonal()[:-1])).sum()
    return -volume - (R[-1, -1] ** 2 + (len(y) - X.shape[1]) * np.log(2 * np.pi)) / 2


def kriging(V, X, y):
    """The mean and the covariance of the rows after the first len(y), under flat weights."""
    n = len(y)
    through = np.linalg.solve(V[:n, :n], V[:n, n:]).T
    weighted = np.linalg.solve(V[:n, :n], X[:n]).T
    cov, left = np.linalg.inv(weighted @ X[:n]), X[n:] - through @ X[:n]
    return through @ y + left @ cov @ weighted @ y, V[n:, n:] - through @ V[
        :n, n:
    ] + left @ cov @ left.T


# The log likelihood, the weight of x and its standard error, from gls and lme of nlme 3.1.
NLME = [
    ("y ~ x + ar1(t, by=g)", {}, [-903.7603, 0.9384425, 0.1078182]),
    ("y ~ x + ar1(clock, by=g)", {"weights": "w"}, [-945.0629, 0.9448916, 0.1147354]),
    ("y ~ x", {"sigma_formula": "~ x"}, [-962.5377, 0.8111448, 0.1345053]),
    (
        "y ~ x + (1 | g) + ar1(t, by=g)",
        {"sigma_formula": "~ x + f"},
        [-798.5324, 0.9486159, 0.07066925],
    ),
]


@pytest.mark.parametrize("formula, options, expected", NLME)
def test_the_maximum_is_that_of_nlme(formula, options, expected):
    model = blr.fit_table(panel(), formula, **PLUG_IN, **options)
    slope = model.coefficients().iloc[1]
    assert model.converged
    assert_allclose([model.log_evidence, slope["mean"], slope["scale"]], expected, 1e-5)


@pytest.mark.parametrize(
    "groups, length, phi, held",
    [(12, 12, 0.6, None), (3, 130, 0.6, None), (110, 4, -0.5, None), (12, 12, 0.6, 3.0)],
)
def test_crossed_terms_and_every_kind_of_new_row_agree_with_a_dense_gaussian(
    groups, length, phi, held
):
    rows, options = (
        panel(groups, length, phi),
        {"weights": "w", "sigma_formula": "~ x", "sigma_y": held},
    )
    model = blr.fit_table(rows, "y ~ x + (1 | g) + (1 | t) + ar1(t, by=g)", **PLUG_IN, **options)
    gaps = panel(groups, length, phi, 1)[len(rows) :][:25]
    others = gaps[:8].assign(
        g=[0, 0, 0, 1, 1, 999, 999, 999], t=np.array([0, 1, 4, -200, -201, 0, 1, 3])
    )
    others["t"] += np.where(others.t < 0, 199, length)
    new = pd.concat([gaps, others], ignore_index=True)
    both = pd.concat([rows, new])
    (g, t, x, w), n = both[["g", "t", "x", "w"]].to_numpy().T, len(rows)
    X, y = np.column_stack([x**0, x]), rows.y.to_numpy()

    def covariance(of_g, of_t, phi, gamma, noise):
        sds = noise * np.exp(gamma * (x - rows.x.mean())) / np.sqrt(w)
        within = of_g**2 + np.outer(sds, sds) * phi ** abs(t - t[:, None])
        return (g == g[:, None]) * within + of_t**2 * (t == t[:, None])

    best = np.array([*estimates(model).values()])
    height = lambda point: reml(covariance(*point)[:n, :n], X[:n], y)
    assert_allclose(model.log_evidence, height(best), 1e-8)
    for step in 1e-3 * np.eye(5)[: 4 if held else 5]:
        assert max(height(best + step), height(best - step)) < height(best) + 1e-7

    mean, cov = kriging(covariance(*best), X, y)
    assert_allclose(numbers(model.predict(new))[:, :2].T, [mean, np.sqrt(cov.diagonal())], 1e-6)
    for key in "g", "f":
        add = pd.get_dummies(new[key]).to_numpy(float).T
        expected = add @ mean, np.sqrt((add @ cov @ add.T).diagonal())
        assert_allclose(numbers(model.predict(new, total_by=key))[:, :2].T, expected, 1e-6)
    sds, draws = np.sqrt(cov.diagonal()), model.sample(new, 20_000)
    assert abs((np.cov(draws.T) - cov) / np.outer(sds, sds)).max() < 0.05

    precision = np.linalg.inv(covariance(*best)[:n, :n])
    P = precision - precision @ X[:n] @ np.linalg.solve(
        X[:n].T @ precision @ X[:n], X[:n].T @ precision
    )
    assert_allclose(model.residuals(rows).z, P @ (y - 1e3) / np.sqrt(P.diagonal()), atol=1e-5)


def mixture_ends(weights, means, scales, dof):
    below = lambda x, p: weights @ special.stdtr(dof, (x - means) / scales) - p
    return np.array([optimize.brentq(below, -1e6, 1e6, (p,)) for p in (0.025, 0.975)])


def on_a_grid(covariances, log_priors, X, y):
    """The ends of each new row's interval, with the noise's SD integrated in closed form."""
    n, dof, parts = len(y), len(y) - X.shape[1], []
    for V in covariances:
        unexplained = reml(V[:n, :n], X[:n], 0 * y)
        rss = 2 * (unexplained - reml(V[:n, :n], X[:n], y))
        mean, cov = kriging(V, X, y)
        parts.append(
            (unexplained - dof / 2 * np.log(rss), mean, np.sqrt(cov.diagonal() * rss / dof))
        )
    heights, means, scales = map(np.array, zip(*parts))
    weights = special.softmax(heights + log_priors)
    return np.array([mixture_ends(weights, *row, dof) for row in zip(means.T, scales.T)])


@pytest.mark.parametrize("phi, n", [(0.3, 30), (0.8, 60), (1, 60), (-0.7, 40)])
def test_the_integral_over_phi_is_that_of_a_fine_grid(phi, n):
    rows = series(n + 30, phi).iloc[[*range(n), n, n + 4, n + 29]]
    zs, lags = np.linspace(-4, 9, 300), abs(rows.t.to_numpy() - rows.t.to_numpy()[:, None])
    prior = stats.beta(0.5, 0.25).logpdf(special.expit(2 * zs)) - 2 * np.log(np.cosh(zs))
    X = np.column_stack([rows.x**0, rows.x])
    ends = on_a_grid([np.tanh(z) ** lags for z in zs], prior, X, rows.y.to_numpy()[:n])
    found = blr.fit_table(rows[:n], "y ~ x + ar1(t)").predict(rows[n:])[["lower", "upper"]]
    assert (abs(found - ends) / np.diff(ends)).max(axis=None) < 0.04


def test_forecasts_of_a_random_walk_widen_as_its_own_do():
    widths = []
    for seed in range(15):
        rows = series(150, 1, seed)
        fits = (blr.fit_table(rows[:100], "y ~ x + ar1(t)", integrate=i) for i in (True, False))
        widths.append([np.diff(numbers(fit.predict(rows[-1:]))[0, 2:])[0] for fit in fits])
    integrated, plugged = np.median(widths, 0) / (2 * 1.96 * np.sqrt(50))
    assert plugged < integrated and 0.85 < integrated < 1.15


@pytest.mark.parametrize("jitter", [0, 0.3])
def test_many_rows_with_one_gap_give_what_they_do_one_by_one(jitter):
    rows = (
        series(6000, 0.9).sample(frac=0.7, random_state=0).assign(one=1.0, w=lambda t: 1 + t.t % 3)
    )
    rows["t"] += jitter * np.random.default_rng(0).random(len(rows))
    new = series(6003, 0.9)[-3:].assign(one=1.0, w=2.0)
    fit = lambda **more: blr.fit_table(rows, "y ~ x + ar1(t)", weights="w", **more)
    found, expected = (numbers(m.predict(new)) for m in (fit(), fit(sigma_formula="~ one")))
    # The search rounds gaps that are nearly equal.
    assert abs((found - expected) / expected[:, 1:2]).max() < (1e-3 if jitter else 2e-5)


@pytest.mark.parametrize("term", ["ar1(clock)", "(1 | g) + ar1(t, by=g)"])
def test_many_rows_that_leave_phi_open_still_give_intervals(term):
    """Independent noise at uneven times, and two visits whose likeness either term explains."""
    rng, (g, t) = np.random.default_rng(0), np.divmod(np.arange(6000), 2)
    y = rng.normal(size=6000) + ("g" in term) * rng.normal(size=3000)[g]
    rows = pd.DataFrame({"y": y, "g": g, "t": t, "clock": rng.uniform(0.5, 1.5, 6000).cumsum()})
    model = blr.fit_table(rows, f"y ~ {term}")
    new = model.predict(rows[:1].assign(g=-1, clock=1e5))
    assert np.isfinite(model.log_evidence)
    assert_allclose(new["std"], y.std(), 0.02)


CALENDARS = {
    "month starts": lambda n: pd.date_range("2001", periods=n, freq="MS"),
    "last working days": lambda n: pd.date_range("2001", periods=n, freq="BME"),
    "quarters": lambda n: pd.period_range("2001", periods=n, freq="Q"),
    "years": lambda n: pd.date_range("1950", periods=n, freq="YE").date,
    "days in a zone": lambda n: pd.date_range("2001-03-01", periods=n, tz="Europe/Paris"),
    "weeks as text": lambda n: pd.date_range("2001", periods=n, freq="W").strftime("%Y-%m-%d"),
    "minutes": lambda n: pd.date_range("2001", periods=n, freq="5min"),
    "rounded decimals": lambda n: np.round(1949 + np.arange(n) / 12, 3),
    "every fifth": lambda n: 1800 + 5 * np.arange(n),
}


@pytest.mark.parametrize("calendar", CALENDARS)
def test_even_times_of_any_kind_are_steps(calendar):
    rows, kept = series(70, 0.7), np.delete(np.arange(60), [5, 6, 20])[::-1]
    fit = lambda t: blr.fit_table(t.iloc[kept], "y ~ x + ar1(t)").predict(t.iloc[[5, 60, 69]])
    assert_allclose(fit(rows.assign(t=CALENDARS[calendar](70))), fit(rows), 1e-5)


def test_a_latent_prediction_and_a_mean_leave_the_last_residual_out():
    rows = series(61, 0.7)
    model = blr.fit_table(rows[:60], "y ~ x + ar1(t)")
    line = model.coefficients()["mean"] @ [1, rows.x[60]]
    assert_allclose(model.predict(rows[60:], latent=True)["mean"], line)
    assert_allclose(model.means(rows[60:], {"x": rows.x[60]})["mean"], line)
    assert abs(model.predict(rows[60:])["mean"].item() - line) > 0.1


def test_useless_columns_in_sigma_formula_cost_little():
    rng, losses = np.random.default_rng(0), []
    for _ in range(4):
        rows = (
            pd.DataFrame(rng.lognormal(0, 0.5, (1150, 15)))
            .add_prefix("x")
            .assign(y=rng.normal(size=1150))
        )
        each = (
            blr.fit_table(rows[:150], "y ~ 1", sigma_formula=s).predict(rows[150:])
            for s in (None, "~ .")
        )
        losses.append(
            np.subtract(
                *(stats.norm.logpdf(rows.y[150:], p["mean"], p["std"]).mean() for p in each)
            )
        )
    assert np.mean(losses) < 0.015


def test_levels_with_very_different_noises_get_their_own_intervals():
    rng, sds = np.random.default_rng(0), np.array([0.01, 1, 100])
    rows = pd.DataFrame(
        {"f": np.repeat(list("abc"), 15), "y": rng.normal(size=45) * sds.repeat(15)}
    )
    found = blr.fit_table(rows, "y ~ f", sigma_formula="~ f").predict(rows[::15])
    alone = blr.fit_table(rows, "y ~ 1", by="f", pool=False).predict(rows[::15])
    assert_allclose(found.upper - found.lower, alone.upper - alone.lower, 0.06)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(-6, 6), st.sampled_from(["normal", "student"]))
def test_order_units_and_the_reference_level_change_nothing(seed, power, tails):
    rows, unit = panel(6, 10), 10**power
    other = rows.sample(frac=1, random_state=seed).assign(
        y=lambda t: unit * t.y, x=lambda t: t.x / unit
    )
    other["f"] = other.f.replace("a", "z")
    fit = lambda t: blr.fit_table(t, "y ~ x + ar1(t, by=g)", sigma_formula="~ x + f", tails=tails)
    a, b = (numbers(fit(t).predict(t.sort_index()[:5].assign(t=20))) for t in (rows, other))
    assert abs((b / unit - a) / a[:, 1:2]).max() < 0.06


@pytest.mark.parametrize("dof, seed", [(1.5, 0), (3, 1), (8, 2), (50, 3)])
def test_a_student_location_agrees_with_its_exact_posterior(dof, seed):
    y = np.random.default_rng(seed).standard_t(dof, 60)
    means, scales, dofs = (
        np.linspace(-1.2, 1.2, 121),
        np.geomspace(0.3, 3, 30),
        np.geomspace(1, 150, 30),
    )
    each = stats.t.logpdf(y, dofs[:, None, None, None], means[:, None], scales[:, None, None])
    heights = each.sum(-1) + np.log(stats.gamma(2, scale=10).pdf(dofs) * dofs)[:, None, None]
    weights = special.softmax(heights)
    cell = (means[1] - means[0]) * np.log(scales[1] / scales[0]) * 2 * np.log(dofs[1])
    marginal = weights.sum((0, 1))
    ends = np.interp([0.025, 0.975], marginal.cumsum() - marginal / 2, means)
    model = blr.fit_table(pd.DataFrame({"y": y}), "y ~ 1", tails="student")
    assert abs(model.log_evidence - special.logsumexp(heights) - np.log(cell)) < 0.3
    found = model.coefficients().iloc[0]
    assert abs(found["mean"] - marginal @ means) < 0.15 * found["std"]
    assert_allclose(found.upper - found.lower, np.ptp(ends), 0.15)
    for level in 0.5, 0.95, 0.99:
        new = model.predict(pd.DataFrame({"y": [0]}), level).iloc[0]
        inside = np.diff(
            stats.t.cdf(
                [new.lower, new.upper],
                dofs[:, None, None, None],
                means[:, None],
                scales[:, None, None],
            )
        )
        assert_allclose(
            1 - (weights * inside[..., 0]).sum(), 1 - level, 0.1 if level < 0.9 else 0.4
        )


@pytest.mark.parametrize("size", [1e4, 1e6, -1e12])
@pytest.mark.parametrize(
    "terms, sigma", [("x", None), ("x + ar1(t, by=g)", "~ f"), ("s(x) + f + (1 | g)", None)]
)
def test_a_gross_error_moves_nothing(terms, sigma, size):
    rows = panel(8, 10)
    spoiled = rows.assign(y=rows.y + size * 5 * (rows.index == 0))
    fits = [
        blr.fit_table(t, f"y ~ {terms}", sigma_formula=sigma, tails="student")
        for t in (rows[1:], spoiled)
    ]
    clean, found = (numbers(fit.coefficients()) for fit in fits)
    assert abs((found - clean) / clean[:, 1:2]).max() < 0.1


def test_an_outlier_does_not_hide_the_correlation():
    rows = series(200, 0.8)
    rows.loc[70, "y"] += 150
    assert (
        abs(estimates(blr.fit_table(rows, "y ~ x + ar1(t)", tails="student"))["ar1 t"] - 0.8) < 0.1
    )


@pytest.mark.parametrize("dof", [1, 2.5, 6, 300])
@pytest.mark.parametrize("share, count", [(1, 1), (1, 12), (0.7, 1), (0.5, 200)])
def test_a_sum_of_student_shocks_has_the_quantiles_of_a_simulation(dof, share, count):
    rng, levels = np.random.default_rng(0), np.array([0.5, 0.8, 0.95])
    variances = 1 - share + share * (dof / rng.chisquare(dof, (20_000, count))).mean(1)
    scale, inverse = student_sums.fitted(float(dof), np.array([share]), np.array([count]))
    ends = scale * stats.t.ppf((1 + levels) / 2, 1 / max(inverse[0], 1e-9))
    inside = special.erf(ends[:, None] / np.sqrt(2 * variances)).mean(1)
    assert_allclose(inside, levels, atol=0.015)


@pytest.mark.parametrize("options", [{"tails": 3}, {"sigma_formula": "~ x"}])
def test_draws_have_the_intervals_of_rows_and_totals(options):
    rows = series(70, 0.7)
    model = blr.fit_table(rows[:60], "y ~ x + ar1(t)", **options)
    draws = model.sample(rows[60:], 20_000)
    ends = pd.concat([model.predict(rows[60:]), model.predict(rows[60:], total_by=[])])
    draws = np.column_stack([draws, draws.sum(1)])
    assert_allclose(
        ((draws > ends.lower.values) & (draws < ends.upper.values)).mean(0), 0.95, atol=0.01
    )


def test_by_is_the_bar_of_the_varying_terms():
    rows, options = panel(12, 10), {"tails": 5, "sigma_formula": "~ f"}
    groups = blr.fit_table(rows, "y ~ x + ar1(t, by=g)", by="g", varying="intercept", **options)
    bars = blr.fit_table(rows, "y ~ x + (1 | g) + ar1(t, by=g)", **options)
    assert_allclose(groups.predict(rows.assign(t=20)), bars.predict(rows.assign(t=20)))
    assert_allclose(groups.population()["mean"], fixed := bars.coefficients()["mean"])
    assert_allclose(groups.population().between_std, [estimates(bars)["g intercept"], 0])
    own = fixed[0] + bars.effects("g")["mean"]
    assert_allclose(groups.coefficients()["mean"][::2], own)
    assert_allclose(groups.contrast({"intercept": 1})["mean"], own)
    assert groups.status.shape == (12,)


@pytest.mark.parametrize(
    "terms, options",
    [
        ("x + (1 | g) + ar1(t, by=g)", {"sigma_formula": "~ x", "weights": "w"}),
        ("x + ar1(clock, by=g)", {"by": "g", "tails": "student", "integrate": False}),
        ("x + f", {"tails": 4, "prior": {"x": (0, 1)}}),
        ("x + f + ar1(t, by=g)", {"prior": "learned"}),
    ],
)
def test_an_update_and_a_stored_model_answer_as_one_fit_does(terms, options, tmp_path):
    rows, fit = panel(10, 10), lambda t: blr.fit_table(t, f"y ~ {terms}", **options)
    first, new = (rows.g > 0) & (rows.t < 8), rows[:6].assign(t=12, clock=12.0)
    blr.save(tmp_path / "file", fit(rows[first]))
    updated, expected = (
        blr.load(tmp_path / "file").update(rows[~first]),
        numbers(fit(rows).predict(new)),
    )
    assert abs((numbers(updated.predict(new)) - expected) / expected[:, 1:2]).max() < 0.01
    twin = pickle.loads(pickle.dumps(updated))
    assert_allclose(twin.predict(new), updated.predict(new), 1e-9)
    assert repr(twin) == repr(updated)


NOISES = {
    "plain": lambda rng, x: rng.normal(size=len(x)),
    "ar1": lambda rng, x: ar1(rng, 0.6, len(x)),
    "sigma_formula": lambda rng, x: rng.normal(size=len(x)) * np.where(x > 0, 2.5, 1),
    "tails": lambda rng, x: rng.standard_t(2.5, len(x)),
}


@pytest.mark.parametrize("truth", NOISES)
def test_the_evidence_and_the_printed_advice_find_the_true_noise(truth):
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], 300)
    rows = pd.DataFrame({"week": np.arange(300), "x": x, "y": x + NOISES[truth](rng, x)})
    rows = rows.sample(frac=1, random_state=0)
    models = {
        "plain": blr.fit_table(rows, "y ~ x"),
        "ar1": blr.fit_table(rows, "y ~ x + ar1(week)"),
        "sigma_formula": blr.fit_table(rows, "y ~ x", sigma_formula="~ x"),
        "tails": blr.fit_table(rows, "y ~ x", tails="student"),
    }
    # Light Student tails are so like a normal's that these rows cannot tell the two apart.
    rivals = {name: m for name, m in models.items() if (truth, name) != ("plain", "tails")}
    assert blr.compare(rivals).set_index("name").probability.idxmax() == truth
    advice = {
        "ar1": "ar1(week)",
        "sigma_formula": 'sigma_formula="~x"',
        "tails": 'tails="student"',
    }
    shown = lambda model: [
        name for name, text in advice.items() if text in " ".join(repr(model).split())
    ]
    assert shown(models["plain"])[:1] == [truth][: truth != "plain"]
    assert "esiduals" not in repr(models[truth])


@pytest.mark.parametrize(
    "formula, sigma, noise, advice",
    [
        ("y ~ x", None, lambda rng, x, t: ar1(rng, -0.6, len(x)), "Add ar1(t)"),
        ("y ~ x", None, lambda rng, x, t: rng.normal(x**2), "Write s(x)"),
        ("y ~ x", None, lambda rng, x, t: rng.lognormal(size=len(x)), "skewed"),
        ("y ~ s(x)", None, lambda rng, x, t: rng.normal(0, 0.2 + x**2), '"~cr(x, df=4,'),
        ("y ~ x + t", "~t", lambda rng, x, t: rng.normal(0, np.exp(x / 2)), '"~ t + x"'),
    ],
)
def test_the_advice_names_what_is_missing(formula, sigma, noise, advice):
    rows = series(400, 0)
    rows["y"] = noise(np.random.default_rng(1), rows.x, rows.t)
    assert advice in " ".join(repr(blr.fit_table(rows, formula, sigma_formula=sigma)).split())


def test_totals_of_a_skewed_y_under_heavy_tails_warn():
    rows = series(500, 0)
    model = blr.fit_table(rows.assign(y=np.exp(rows.y - rows.x)), "y ~ 1", tails="student")
    with pytest.warns(UserWarning, match="totals are off"):
        model.predict(rows, total_by=[])


def test_sound_models_get_no_advice():
    formula = "y ~ x + f + (1 | g)"
    for seed in range(20):
        rows = panel(8, 10).assign(y=np.random.default_rng(seed).normal(size=64))
        assert "esiduals" not in repr(blr.fit_table(rows, formula if seed < 5 else "y ~ x + f"))
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        exact = blr.fit_table(series(500, 0).eval("y = t / 7"), "y ~ t")
    assert "esiduals" not in repr(exact)
    assert "tails" not in repr(blr.fit_table(series(500, 0).eval("y = x > 1.8"), "y ~ 1"))


@pytest.mark.parametrize(
    "formula, options, message",
    [
        ("y ~ x + ar1(t)", {}, r"each time once in a series.*positions \d+ and \d+.*by="),
        ("y ~ x + ar1(f, by=g)", {}, "must hold numbers"),
        ("y ~ x + ar1(month, by=g)", {}, "dates written as digits"),
        ("y ~ x + ar1(clock, by=w)", {}, "no series has two rows"),
        ("y ~ x + ar1(t, g)", {}, r"Write ar1\(time\)"),
        ("y ~ x * ar1(t, by=g)", {}, "cannot be in a product"),
        ("y ~ ar1(t, by=g) + ar1(clock)", {}, "takes one ar1"),
        ("y ~ x", {"sigma_formula": "y ~ x"}, "no left side"),
        ("y ~ x", {"sigma_formula": "~ np.log(y)"}, "uses the response"),
        ("y ~ x", {"sigma_formula": "~ s(x)"}, "only plain terms"),
        ("y ~ x", {"sigma_formula": "~ z"}, "no column 'z'"),
        ("y ~ x", {"tails": "heavy"}, "tails must be"),
        ("y ~ x", {"tails": 4, "by": "g", "pool": False}, r"put C\(g\) in sigma_formula"),
        ("mostly_0 ~ x", {"tails": "student"}, "values tie"),
        ("I(y * (g > 1)) ~ x + C(g)", {"sigma_formula": "~ C(g)"}, "whose y is constant"),
    ],
)
def test_what_cannot_be_fitted_is_refused_by_name(formula, options, message):
    rows = panel(5, 14).assign(month=lambda t: 202001 + t.t % 12 + t.t // 12 * 100)
    with pytest.raises((ValueError, TypeError), match=message):
        blr.fit_table(rows.assign(mostly_0=rows.y * (rows.t < 3)), formula, **options)


def test_gross_errors_are_counted_unless_they_may_be_a_new_level():
    rows = series(100, 0.5)
    fit = lambda far: blr.fit_table(rows.assign(y=rows.y + 1e5 * far), "y ~ x + ar1(t)", tails=4)
    assert "gross errors left out: 5" in " ".join(repr(fit(rows.t // 5 == 10)).split())
    with pytest.raises(ValueError, match="ends with 5 rows"):
        fit(rows.t >= 95)


def test_rows_cannot_be_added_twice_and_rolling_fits_take_no_ar1():
    rows = series(30, 0.5)
    with pytest.raises(ValueError, match="a time of the fitted rows"):
        blr.fit_table(rows, "y ~ x + ar1(t)").update(rows[-1:])
    with pytest.raises(ValueError, match="whole table"):
        blr.rolling_table(rows, "y ~ x + ar1(t)", order="t")
