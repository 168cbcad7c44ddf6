"""Stored results of the options that the other fixtures miss, and what each must keep answering.

`python -m tests.stored_options FOLDER` wrote `version2/options` with the code of commit c367023,
and `version2/extended`, which has the optional fields of that version, with that of 7d591a1. Never
write them again: they stand for files on users' disks.
"""

import pickle
import sys
import warnings
from pathlib import Path

import jax
import narwhals as nw
import numpy as np

import jaxblr as blr

from .stored_models import TABLE, X, Y, i, y

HERE = Path(__file__).parent
ROWS = TABLE.assign(w=1 + i % 4 / 2, twice=2 * TABLE.x, h=i % 2, c=i % 5 * 1.0)
ROWS["day"] = np.datetime64("2024-02-01", "us") + i * np.timedelta64(1, "D")
# The first group never has the level "c", and the last has one row.
UNEVEN = ROWS[~((i % 5 == 0) & (i % 3 == 2)) & ((i % 5 < 4) | (i == 4))]
GAPS = ROWS.assign(g=ROWS.g.where(i != 7), y=ROWS.y.where(i != 20)).set_axis(100 - i)
NAMED = ROWS[["x", "z"]]


def table(name):
    """The rows that a stored model was fitted on, in its library."""
    rows = UNEVEN if "uneven" in name else ROWS
    library = next((word for word in ("polars", "pyarrow") if word in name), None)
    columns = {column: rows[column].to_numpy() for column in rows}
    return nw.from_dict(columns, backend=library).to_native() if library else rows


def form_rows(d, n):
    """Rows with three outputs."""
    X = np.cos(np.outer(1 + i[:n], 1 + i[:d]) ** 1.1)
    return X, X[:, :3] + np.sin(np.outer(1 + i[:n], [3, 5, 7])) / 4


def models():
    def groups(name, **options):
        options = {"x": ["x", "z"], "by": "g", "integrate": True} | options
        return name, lambda: blr.fit_groups(table(name), y="y", **options)

    def formula(name, text="y ~ x + z", **options):
        return name, lambda: blr.fit_table(table(name), text, **options)

    def rolling(name, rows, text="y ~ x", **options):
        return name, lambda: blr.rolling_table(rows(), text, **options)

    full = blr.Prior.from_cov([1.0, 0, 0], [[np.inf, 0, 0], [0, 4, 0.125], [0, 0.125, 1]])
    return [
        groups("groups_independent", noise="independent"),
        groups("groups_maximum", varying="intercept", integrate=False, reml=False),
        groups("groups_diagonal", varying=["intercept", "x"], cov="diagonal", weights="w"),
        groups("groups_held_polars", by=["g", "h"], sigma_y=0.75, intercept=False),
        groups("groups_prior", prior=blr.Prior(0.5, 3.0)),
        groups("groups_prior_maximum", prior=full, by=["g"], integrate=False),
        groups("groups_prior_independent", prior=full, noise="independent"),
        groups("groups_prior_uneven", prior=blr.Prior(0.0, np.inf), sigma_y=0.5),
        groups("groups_dependent", x=["x", "twice"], varying="intercept"),
        formula("table_given", "y ~ x + z + f", prior={"x": (0.5, 0.25)}, weights="w"),
        formula("table_dependent", "y ~ x + twice + day", prior="flat", sigma_y=0.75),
        formula("table_alone_uneven", "y ~ x + f", by="g", pool=False, prior="flat"),
        formula("table_alone_learned", by="g", pool=False, prior="learned"),
        formula("table_intercepts_pyarrow", "y ~ x + f + c", by="g", varying="intercept"),
        formula("table_diagonal_polars", by=["g", "h"], cov="diagonal", reml=False, weights="w"),
        formula("table_pooled_uneven", "y ~ x + twice", by="g", varying="intercept", sigma_y=0.75),
        rolling("rolling_gaps", lambda: GAPS, order="day", by="g", window=5, missing="drop"),
        rolling("rolling_polars", lambda: table("polars"), "y ~ x + f", order="t", halflife=9),
    ]


def results():
    from jaxblr.flax import BayesianLastLayer
    from jaxblr.sklearn import BayesianLinearRegressor

    def layer():
        head = BayesianLastLayer(2, 2, prior_scale=10.0, sigma_y=[0.5, 20])
        head.update(X[:, 1:], Y)
        return head

    means = blr.Prior.from_cov([[1.0, 2], [0, 0], [0, 1]], np.eye(3) + 0.5)
    post = blr.fit(X, Y, means, [0.5, 20])
    groups = blr.summarize_groups(X, y, i % 5, 6)
    return [
        ("means", lambda: means),
        ("rounded", lambda: blr.Prior(5400000.2, 0.01)),
        ("predictive", lambda: blr.predict(post, X[:3])),
        ("shapes", lambda: jax.eval_shape(lambda: post)),
        ("named", lambda: blr.fit(NAMED, y, blr.Prior(), 1.0)),
        ("outputs", lambda: blr.learn(X, Y, blr.Prior.from_cov(0, np.eye(3) + 0.5))),
        ("independent", lambda: blr.learn_pooled(groups, noise="independent", integrate=True)),
        ("wide", lambda: BayesianLinearRegressor().fit(np.cos(np.outer(i[:4], range(101))), y[:4])),
        ("layer", layer),
    ]


def answers(name, value):
    """What a user could read from it, by name."""
    if name.startswith(("groups", "table", "rolling")):
        with warnings.catch_warnings(action="ignore"):  # some rows leave weights open
            return _of_a_table(name, value)
    if name == "shapes":
        return {"shape": jax.eval_shape(lambda post: post.cov, value).shape}
    if name == "uneven_drift":
        return {"mean": value.smoothed.mean, "std": value.smoothed.std}
    if name == "correlated_summary":
        return {"noise_cov": blr.condition(value, blr.Prior(), 1.0, noise_dof=3).noise_cov}
    if name == "correlated_predictive":
        return {"std": value.std, "log_prob": value.log_prob(Y)}
    if name.startswith(("spectral", "deferred", "low_rank")):
        post = getattr(value, "posterior", value)
        draw = blr.sample(jax.random.key(0), post)
        return {"mean": post.mean, "std": post.std, "log_evidence": post.log_evidence, "draw": draw}
    if name == "summaries":
        post = blr.condition(blr.merge(value, axis=0), blr.Prior(), 1.0)
        return {"count": value.count, "mean": post.mean, "log_evidence": post.log_evidence}
    if name == "layer":
        return {"mean": value(X[:3, 1:]).mean, "std": value(X[:3, 1:]).std}
    if name == "wide":
        return dict(zip(("mean", "std"), value.predict(np.eye(3, 101), return_std=True)))
    post = getattr(value, "posterior", None)
    names = "mean", "scale", "std", "dof", "sigma_y", "noise_dof", "mean_cov", "log_evidence"
    names += "noise_cov", "log_bayes_factor", "tail_dof", "row_weights"
    parts = {"": value, "posterior ": post, "prior ": getattr(value, "prior", None)}
    read = {
        role + name: getattr(part, name, None) for role, part in parts.items() for name in names
    }
    return {name: a for name, a in read.items() if a is not None}


def _of_a_table(name, model):
    frames, rows = {"coefficients": model.coefficients()}, table(name)
    if name.startswith("rolling"):
        frames["forecasts"], numbers = model.forecasts(), {}
    else:
        names = "sigma_y", "log_evidence", "status", "converged"
        numbers = {name: getattr(model, name) for name in names} | {"labels": repr(model.labels)}
        frames["predict"] = model.predict(rows)
        unseen = nw.from_native(rows).with_columns(g=nw.lit("new")).to_native()
        if name.startswith("groups") or (model.labels and "alone" not in name):
            frames |= {"population": model.population(), "unseen": model.predict(unseen)}
    if name.startswith("groups"):
        numbers |= {"prior mean": model.prior.mean, "prior cov": model.prior.cov}
        numbers["noise_dof"] = model.noise_dof or np.nan
    if name.startswith("table"):
        frames["contrast"] = model.contrast({"x": 2})
        frames["totals"] = model.predict(rows, total_by="h")
        frames["residuals"] = model.residuals(rows)
    if name == "rolling_drift":
        frames |= {"smoothed": model.coefficients(smoothed=True), "variances": model.variances()}
    if name in ("table_serial", "table_heavy"):
        frames["forecast"] = model.predict(rows.assign(t=rows.t + 100 * (i[: len(rows)] % 2) - 0.5))
    if name == "table_serial":
        frames["variances"] = model.variances()
    for title, frame in frames.items():
        for column in nw.from_native(frame).iter_columns():
            if column.dtype.is_numeric():
                numbers[f"{title} {column.name}"] = column.to_numpy().astype(float)
    return numbers


def write(folder, makers, pickled_only):
    folder.mkdir(parents=True)
    expected = {}
    for name, make in makers:
        with warnings.catch_warnings(action="ignore"):
            value = make()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if not name.startswith((*pickled_only, "shapes", "wide", "layer")):
            with jax.enable_x64(name.startswith("groups")):
                blr.save(folder / f"{name}.npz", value)
        expected |= {f"{name}/{key}": np.asarray(a) for key, a in answers(name, value).items()}
    np.savez_compressed(folder.with_name(f"{folder.name}_expected.npz"), **expected)


if __name__ == "__main__":
    write(HERE / sys.argv[1], models() + results(), ["rolling"])
