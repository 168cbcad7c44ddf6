"""`rolling_table` works a stretch at a time: neither the answers nor the memory may show it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from jaxblr._tables import rolling_fits

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore::UserWarning")]


def table(n, levels):
    """Three series, with ties in time and a level that comes late."""
    rng = np.random.default_rng(0)
    x, f = rng.normal(size=n), rng.integers(levels, size=n)
    f[: n // 8] = f[: n // 8].clip(1)
    columns = {"g": rng.integers(3, size=n), "t": np.arange(n) // 2, "x": x, "f": f}
    return pd.DataFrame(columns).assign(y=x + f + rng.normal(size=n))


@pytest.mark.parametrize("mode", [{}, {"window": 12}, {"window": 400}, {"halflife": 30}], ids=str)
def test_short_stretches_give_the_same_tables(mode, monkeypatch):
    rows = table(3000, 3)
    fit = lambda: blr.rolling_table(rows, "y ~ x + C(f)", order="t", by="g", **mode)
    whole = fit()
    monkeypatch.setattr(rolling_fits, "_ROOM", 2**10)
    pieces = fit()
    pd.testing.assert_frame_equal(pieces.coefficients(), whole.coefficients(), rtol=1e-8)
    pd.testing.assert_frame_equal(pieces.forecasts(), whole.forecasts(), rtol=1e-8)


def test_many_levels_keep_no_factor_for_each_row():
    rows = table(6000, 60)
    tracemalloc.start()
    model = blr.rolling_table(rows, "y ~ x + C(f)", order="t")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(rows) * 61**2 * 8 / 2
    X = np.column_stack([np.ones(len(rows)), rows.x, np.eye(60)[rows.f][:, 1:]])
    assert_allclose(model.coefficients()["mean"][-61:], np.linalg.lstsq(X, rows.y)[0], atol=1e-9)
