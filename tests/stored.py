"""What users may have stored, and the numbers that each stored thing must keep giving.

The files in `released` were written by `python -m tests.stored` with the code of commit 9cc7426.
Never write them again: they stand for files on users' disks.
"""

import pickle
from pathlib import Path

import jax
import narwhals as nw
import numpy as np

import jaxblr as blr

FOLDER = Path(__file__).parent / "released"
i = np.arange(24)
X = np.column_stack([np.ones(24), 2000.0 + i, np.cos(i * i)])
Y = np.column_stack([0.3 * i + i % 3 + np.sin(7 * i), np.cos(3 * i) - X[:, 2]])
y, WEIGHTS, WIDE = Y[:, 0], 1 + i % 4 / 2, np.cos(np.outer(i + 1, np.arange(120)) ** 1.1)
COV = np.array([[np.inf, 0, 0], [0, 4, 1], [0, 1, 2]])


def table(library):
    columns = {"g": [f"é{j % 3}" for j in i], "x": 1.75e9 + 60 * i, "y": y}
    return nw.from_dict(columns, backend=library).to_native()


def results():
    """One of each type of result, in the default dtype."""
    full, groups = blr.Prior.from_cov([0, 1, 0], COV), blr.summarize_groups(X, y, i % 3, 4)
    post = blr.fit(X, Y, full, [0.5, 2], noise_dof=3, weights=WEIGHTS)
    return {
        "scalar prior": blr.Prior(0.1, 3.3),
        "full prior": full,
        "priors": jax.vmap(blr.Prior)(np.zeros(3), np.array([0, 1, np.inf])),
        "summary": blr.summarize(X, Y, weights=WEIGHTS),
        "summaries": groups,
        "posterior": post,
        "known noise": blr.fit(X, y, blr.Prior(0, 1e3), 0.7),
        "posteriors": jax.vmap(lambda s: blr.condition(s, blr.Prior(0, 1e3), 0.7))(groups),
        "predictive": blr.predict(post, X[:3]),
        "learned": blr.learn(X, y, blr.Prior(0, [np.inf, 1, 1]), scale_mode="ard"),
        "pooled": blr.learn_pooled(groups, varying=[True, False, False]),
        "status": blr.Status.IMPROPER,
    }


def models():
    """What computes in float64 whatever the settings, and the adapters."""
    from jaxblr.numpyro import CollapsedLinear
    from jaxblr.sklearn import BayesianLinearRegressor

    groups = lambda library, **options: blr.fit_groups(
        table(library), y="y", x="x", by="g", **options
    )
    return {
        "pandas groups": groups("pandas", varying="intercept"),
        "polars groups": groups("polars", varying="intercept"),
        "pyarrow groups": groups("pyarrow", prior=blr.Prior(0, np.inf), sigma_y=0.5),
        "estimator": BayesianLinearRegressor().fit(X[:, 1:], Y, sample_weight=WEIGHTS),
        "wide estimator": BayesianLinearRegressor(sigma_y=0.5).fit(WIDE, y),
        "distribution": CollapsedLinear(X, blr.Prior(0, 1e3), 0.7),
    }


def layer():
    from jaxblr.flax import BayesianLastLayer

    return BayesianLastLayer(2, 2, prior_scale=100.0, sigma_y=[0.5, 2])


def numbers(name, value):
    """What a user could read from it, at once and after giving it more rows."""
    each = lambda function, a: jax.vmap(function)(a) if name.endswith("s") else function(a)
    if isinstance(value, blr.Status):
        return [int(value)]
    if isinstance(value, blr.Prior):
        return [value.mean, value.scale, value.cov]
    if isinstance(value, blr.Summary):
        post = each(lambda s: blr.condition(blr.merge(s, s), blr.Prior(0, 1e3), 0.7), value)
        return [value.count, value.status, post.mean, post.std, post.log_evidence]
    if isinstance(value, blr.Posterior):
        more = each(lambda p: blr.update(p, X[:2], Y[:2] if p.mean.ndim == 2 else y[:2]), value)
        names = "mean", "cov", "sigma_y", "dof", "log_evidence_per_output", "status"
        return [getattr(post, name) for post in (value, more) for name in names]
    if isinstance(value, blr.Predictive):
        return [value.mean, value.std, value.latent_std, *value.interval()]
    if isinstance(value, blr.Learned):
        own = [value.prior.scale, value.sigma_y, value.log_evidence, value.converged, value.steps]
        return [*own, value.posterior.mean, value.posterior.std, getattr(value, "mean_cov", 0)]
    if isinstance(value, blr.TableFit):
        found = nw.from_native(value.predict(table(name.split()[0]), "raise"))
        return [found["mean"].to_numpy(), found["std"].to_numpy(), value.log_evidence]
    if name == "distribution":
        return [value.log_prob(y)]
    if name == "layer":
        before = value(X[:3, 1:])
        value.update(X[:2, 1:], Y[:2])
        return [before.mean, before.std, value(X[:3, 1:]).mean, value.posterior.log_evidence]
    rows, targets = (WIDE, y) if name == "wide estimator" else (X[:, 1:], Y)
    before = [value.coef_, value.intercept_, *value.predict(rows[:3], return_std=True)]
    return [*before, value.partial_fit(rows[:2], targets[:2]).coef_]


def write():
    from flax import nnx, serialization

    expected = {}

    def keep(folder, values):
        (FOLDER / folder).mkdir(parents=True)
        for name, value in values.items():
            (FOLDER / folder / f"{name.replace(' ', '_')}.pickle").write_bytes(pickle.dumps(value))
            for j, a in enumerate(numbers(name, value)):
                expected[f"{folder}/{name}/{j}"] = np.asarray(a)

    head = layer()
    head.update(X[:, 1:], Y, weights=WEIGHTS)
    checkpoint = serialization.to_bytes(nnx.to_pure_dict(nnx.state(head)))
    (FOLDER / "layer.msgpack").write_bytes(checkpoint)
    keep("float32", results())
    keep("models", models() | {"layer": head})
    with jax.enable_x64(True):
        keep("float64", results())
    np.savez_compressed(FOLDER / "expected.npz", **expected)


if __name__ == "__main__":
    write()
