"""A result of each kind and form that format 3 holds.

`python -m tests.stored_kinds NAME` wrote each folder of `version3` with the code of the commit that
added it. Never write one again: it stands for files on users' disks.
"""

import sys
from functools import partial
from unittest import mock

import jax
import numpy as np

import jaxblr as blr
from jaxblr._base.rows import Sizes
from jaxblr._model import forms

from . import stored_options
from .stored_models import X, Y, i, y
from .stored_options import form_rows

MODELS = (
    *("groups_independent", "groups_held_polars", "groups_prior_maximum", "table_given"),
    *("table_alone_uneven", "table_intercepts_pyarrow", "rolling_gaps", "rolling_polars"),
)


def kinds():
    spline = lambda: blr.fit_table(stored_options.ROWS, "y ~ x + bs(z, df=4) + center(day)")
    flat = np.array([[np.inf, 0, 0], [0, 4, 1], [0, 1, 2]])
    return [
        *(pair for pair in stored_options.models() if pair[0] in MODELS),
        *stored_options.results(),
        ("table_spline", spline),
        ("priors", lambda: jax.vmap(blr.Prior)(np.zeros(3), np.array([0, 1, np.inf]))),
        ("summaries", lambda: blr.summarize_groups(X, y, i % 5, 6)),
        ("posterior", lambda: blr.fit(X, Y, blr.Prior.from_cov(0, flat), [0.5, 20], noise_dof=3)),
        ("blocks", lambda: blr.learn(X, y, blr.Prior(0, [np.inf, 1, 1]), blocks=[0, 0, 1])),
        ("window", lambda: blr.rolling(X[:9], y[:9], blr.Prior(), 1.0, window=4)),
    ]


def shared_designs():
    joint = lambda: blr.fit(X, Y, blr.Prior(), 1.0, noise_dof=3, correlated=True)
    return [
        ("screening", lambda: blr.screen(X, Y, X**2, blr.Prior(), 1.0, noise_dof=3)),
        ("correlated_summary", lambda: blr.summarize(X, Y, correlated=True)),
        ("correlated_posterior", joint),
        ("correlated_predictive", lambda: blr.loo(joint(), X, Y)),
        *((name, partial(as_if_large, make)) for name, make in of_large_problems()),
    ]


def marginals():
    options = {"order": "day", "by": "g", "window": 5, "missing": "drop"}
    return [("rolling_gaps", lambda: blr.rolling_table(stored_options.GAPS, "y ~ x", **options))]


def mixed():
    rows, formula = stored_options.ROWS, "y ~ x + s(z, k=5) + (x | g) + (1 | g:h)"
    return [
        ("table_mixed", lambda: blr.fit_table(rows, formula, weights="w")),
        ("table_smooths", lambda: blr.fit_table(rows, "y ~ x + s(z, k=4, by=f)", integrate=False)),
    ]


def drifts():
    step, times = blr.Prior.from_root(0.01, np.tri(3, 2) / 8), i[:9] % 3
    uneven = lambda: blr.rolling(X[:9], y[:9], blr.Prior(), 1.0, drift=step, elapsed=times)
    options = {"order": "t", "by": "g", "drift": "learned"}
    return [
        ("uneven_drift", uneven),
        ("rolling_drift", lambda: blr.rolling_table(stored_options.ROWS, "y ~ x", **options)),
    ]


def noises():
    fit = lambda formula, **options: partial(blr.fit_table, stored_options.ROWS, formula, **options)
    spiked, prior = Y + 30 * (i % 11 == 0)[:, None], blr.Prior(0, [np.inf, 1, 1])
    learned = lambda: blr.learn(X, spiked, prior, tails="student", mask=i % 7 > 0)
    both = {"sigma_formula": "~ x", "tails": "student", "integrate": False}
    return [
        ("student_learned", learned),
        ("student_predictive", lambda: blr.predict(learned().posterior, X[:4])),
        ("table_serial", fit("y ~ x + ar1(t, by=g)", weights="w")),
        ("table_heavy", fit("y ~ x + ar1(t, by=g)", by="g", varying="intercept", **both)),
    ]


def of_large_problems():
    """Their shapes are those of no other fixture, since programs are cached by their shapes."""
    tall, wide = form_rows(4, 12), form_rows(9, 5)
    flat, sigma = blr.Prior(0.5, np.r_[np.inf, 1:9]), [0.5, 1, 2]
    gaps = {"mask": np.eye(12, 3) == 0, "weights": 1 + i[:12] % 2}
    full = blr.Prior.from_cov(0, np.eye(4) + 0.5)
    return [
        ("spectral", lambda: blr.fit(*tall, full, sigma, noise_dof=3)),
        ("spectral_learned", lambda: blr.learn(*tall)),
        ("deferred", lambda: blr.fit(*tall, blr.Prior(), 0.5, **gaps)),
        ("low_rank", lambda: blr.fit(*wide, flat, 0.5)),
        ("low_rank_learned", lambda: blr.learn(*wide)),
        ("low_rank_joint", lambda: blr.fit(*wide, flat, 0.5, noise_dof=3, correlated=True)),
    ]


def as_if_large(make):
    """The forms of large problems, for ones whose files are small."""
    with (
        mock.patch.object(forms, "too_many_triangles", lambda d, k: k > 2),
        mock.patch.object(Sizes, "wide", property(lambda sizes: sizes.d == 9)),
    ):
        return make()


if __name__ == "__main__":
    makers = {"kinds": kinds, "shared": shared_designs, "marginals": marginals, "mixed": mixed}
    makers |= {"drifts": drifts, "noises": noises}
    stored_options.write(stored_options.HERE / "version3" / sys.argv[1], makers[sys.argv[1]](), ())
