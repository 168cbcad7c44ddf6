"""Stored tables' models, rolling fits and integrated results, and what each must keep answering.

The files in `version2/models` were written by `python -m tests.stored_models` with the code of
commit c367023. Never write them again: they stand for files on users' disks.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxblr as blr
from jaxblr.sklearn import BayesianLinearRegressor

FOLDER = Path(__file__).parent / "version2" / "models"
i = np.arange(60)
X = np.column_stack([np.ones(60), np.sin(i), 50 * np.cos(i * i)])
y = (1 + i % 5) * (1 + X[:, 1] / 4) + X[:, 2] / 100 + (1 + i % 5) / 5 * np.sin(7 * i + 1)
Y = np.column_stack([y, 30 * np.cos(3 * i) - X[:, 2]])
TABLE = pd.DataFrame(
    {"t": i, "g": [f"é{j % 5}" for j in i], "f": [*"abc"] * 20, "x": X[:, 1], "z": X[:, 2], "y": y}
)


def results():
    """Those that hold JAX arrays, in the default dtype."""
    prior, groups = blr.Prior(0.0, [np.inf, 1, 1]), blr.summarize_groups(X, y, i % 5, 6)
    learn = lambda y, **options: blr.learn(X, y, prior, integrate=True, **options)
    pool = lambda **options: blr.learn_pooled(groups, varying=[True, True, False], **options)
    return {
        "window": blr.rolling(X, y, blr.Prior(0.0, np.inf), 1.0, window=9, noise_dof=0),
        "drift": blr.rolling(X, Y, blr.Prior(0.0, 5.0), [0.5, 20], drift=blr.Prior(0.0, 0.01)),
        "integrated": learn(y),
        "held_noise": learn(y, sigma_y=1.5),
        "ard": learn(y, scale_mode="ard"),
        "blocks": learn(y, blocks=[0, 0, 1]),
        "outputs": learn(Y),
        "plain_outputs": blr.learn(X, Y, prior),
        "pooled": pool(integrate=True),
        "pooled_per_group": pool(noise="per_group"),
    }


def models():
    """Those that compute in float64 whatever the settings."""
    fit = lambda formula, **options: blr.fit_table(TABLE, formula, **options)
    groups = lambda **options: blr.fit_groups(TABLE, y="y", x="x", by="g", **options)
    return {
        "table": fit("y ~ bs(x, df=4) + f + center(z)"),
        "table_learned": fit("y ~ x + z + f", prior="learned"),
        "table_pooled": fit("y ~ x + z", by="g", varying=["intercept", "x"]),
        "table_alone": fit("y ~ x + f", by="g", pool=False),
        "table_independent": fit("y ~ x", by="g", noise="independent"),
        "table_per_group": fit("y ~ x", by="g", noise="per_group"),
        "groups_integrated": groups(integrate=True),
        "groups_per_group": groups(noise="per_group"),
        "rolling_table": blr.rolling_table(TABLE, "y ~ x", order="t", by="g", window=6),
        "estimator": BayesianLinearRegressor(integrate=True).fit(X[:, 1:], Y),
    }


def numbers(value):
    """What a user could read from it, without learning anything again."""
    numeric = lambda *tables: [table.select_dtypes("number").to_numpy(float) for table in tables]
    if isinstance(value, blr.RollingFit):
        new = value.forecast
        own = [value.log_evidence, value.log_evidence_per_row, new.mean, new.std, *new.interval()]
        return [*own, *numbers(value.posterior[-1])]
    if isinstance(value, blr.Learned):
        post = value.posterior[1] if isinstance(value, blr.Pooled) else value.posterior
        own = [value.prior.scale, value.sigma_y, value.log_evidence, value.converged, value.steps]
        extra = [getattr(value, name, None) for name in ("noise_dof", "block_scales", "mean_cov")]
        return [*own, *(a for a in extra if a is not None), *numbers(post)]
    if isinstance(value, blr.Posterior):
        more = blr.update(value, *(np.float32(a[:2]) for a in (X, Y if value.mean.ndim > 1 else y)))
        names = "mean", "std", "sigma_y", "dof", "log_evidence", "status"
        return [getattr(post, name) for post in (value, more) for name in names]
    if isinstance(value, blr.RollingTableFit):
        return numeric(value.coefficients(), value.forecasts())
    if isinstance(value, BayesianLinearRegressor):
        return [value.coef_, value.coef_std_, *value.predict_interval(X[:3, 1:])]
    tables = [value.coefficients(), value.predict(TABLE)]
    if value._options.pool:
        tables += [value.population(), value.predict(TABLE.assign(g="new"))]
    if value._options.maximised:  # `fit_groups` answered with less
        tables[0] = tables[0].drop(columns=["scale", "dof"])
    else:
        tables += [value.predict(TABLE, total_by="f"), value.contrast({"intercept": 2})]
    return [value.sigma_y, value.log_evidence, *numeric(*tables)]


def write():
    expected = {}

    def keep(prefix, values):
        for name, value in values.items():
            (FOLDER / f"{prefix}{name}.pickle").write_bytes(pickle.dumps(value))
            if not isinstance(value, blr.RollingTableFit | BayesianLinearRegressor):
                blr.save(FOLDER / f"{prefix}{name}.npz", value)
            for j, a in enumerate(numbers(value)):
                expected[f"{prefix}{name}/{j}"] = np.asarray(a)

    FOLDER.mkdir()
    keep("", results() | models())
    with jax.enable_x64(True):
        keep("float64_", results())
    np.savez_compressed(FOLDER.parent / "models_expected.npz", **expected)


if __name__ == "__main__":
    write()
