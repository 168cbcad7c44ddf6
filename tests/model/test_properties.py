"""Identities that hold for any data. Small integers make ties and rank deficiency common."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference

from ..problems import assert_matches

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.accuracy]

N, D = 7, 3
numbers = st.integers(-3, 3) | st.integers(-1000, 1000).map(lambda i: i / 77)
problems = st.fixed_dictionaries(
    {
        "X": arrays(float, (N, D), elements=numbers),
        "y": arrays(float, N, elements=numbers),
        "weights": arrays(float, N, elements=st.sampled_from([0, 0.01, 1, 50])),
        "mean": arrays(float, D, elements=numbers),
        "scale": arrays(float, D, elements=st.sampled_from([0, 0.1, 1, 300])),
        "sigma_y": st.floats(0.01, 10),
        "noise_dof": st.floats(0.1, 100),
    }
)


def fit(X, y, mean, scale, **rest):
    return blr.fit(X, y, blr.Prior(mean, scale), **rest)


@given(problems)
def test_fit_equals_the_reference(p):
    assert_matches(fit(**p), reference.fit(**p), 1e-7)


@given(problems, arrays(int, N, elements=st.integers(0, 2)))
def test_any_split_and_grouping_of_summaries_equals_fit(p, part):
    a, b, c = (
        blr.summarize(p["X"], p["y"], weights=p["weights"], mask=part == i) for i in range(3)
    )
    prior = blr.Prior(p["mean"], p["scale"])
    for summary in blr.merge(blr.merge(a, b), c), blr.merge(c, blr.merge(b, a)), blr.merge(b, c, a):
        assert summary.count == np.count_nonzero(p["weights"])
        post = blr.condition(summary, prior, p["sigma_y"], noise_dof=p["noise_dof"])
        assert_matches(post, reference.fit(**p), 1e-7)


@given(problems)
def test_evidence_is_the_product_of_one_step_predictions(p):
    total = 0
    for i in range(N):
        before = fit(**p | {"weights": p["weights"] * (np.arange(N) < i)})
        total += np.asarray(blr.predict(before, p["X"], weights=p["weights"]).log_prob(p["y"]))[i]
    assert_allclose(fit(**p).log_evidence, total, rtol=1e-7, atol=1e-7)


@given(problems, arrays(int, D + 1, elements=st.integers(-30, 30)))
def test_units_do_not_matter_in_float32(p, powers):
    p = jax.tree.map(np.float32, p)
    *columns, unit = np.float32(2.0**powers)
    per_weight = unit / np.float32(columns)
    scaled = {"X": p["X"] * columns, "y": p["y"] * unit, "sigma_y": p["sigma_y"] * unit}
    scaled |= {"mean": p["mean"] * per_weight, "scale": p["scale"] * per_weight}
    a, b = fit(**p), fit(**p | scaled)
    assert_allclose(b.scale / per_weight, a.scale, rtol=1e-6)
    assert_allclose(b.mean / per_weight, a.mean, rtol=1e-6, atol=1e-9)
