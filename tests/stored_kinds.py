"""A result of each kind and form that format 3 holds.

`python -m tests.stored_kinds` wrote `version3` with the code of the commit that added it. Never
write it again: it stands for files on users' disks.
"""

import jax
import numpy as np

import jaxblr as blr

from . import stored_options
from .stored_models import X, Y, i, y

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
        ("screening", lambda: blr.screen(X, Y, X**2, blr.Prior(), 1.0, noise_dof=3)),
        ("window", lambda: blr.rolling(X[:9], y[:9], blr.Prior(), 1.0, window=4)),
    ]


if __name__ == "__main__":
    stored_options.write(stored_options.HERE / "version3" / "kinds", kinds(), ())
