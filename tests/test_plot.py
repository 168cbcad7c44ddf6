"""The plots draw the numbers that the results hold."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxblr as blr
import jaxblr.plot

x = np.array([1.0, -1.0, 0.0, 2.0])
line = blr.features.with_intercept


@pytest.fixture(scope="module")
def post():
    return blr.fit(line(x), np.column_stack([x, 3 - x]), blr.Prior(0.0, 5.0), 0.5)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_bands_and_draws(post, ax):
    assert blr.plot.fit(post, x, line, level=0.8, output=1, ax=ax) is ax
    pred = blr.predict(post, line(np.sort(x)))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), pred.mean[:, 1])
    for band, latent in zip(ax.collections, (True, False), strict=True):
        ends = np.ravel([end[:, 1] for end in pred.interval(0.8, latent)])
        np.testing.assert_allclose(np.unique(band.get_paths()[0].vertices[:, 1]), np.sort(ends))
    blr.plot.draws(jax.random.key(0), post, x, line, 200, output=1, ax=ax)
    curves = np.array([curve.get_ydata() for curve in ax.lines[1:]])
    np.testing.assert_allclose(curves.std(0), pred.latent_std[:, 1], rtol=0.2)
    with pytest.raises(ValueError, match="2 outputs"):
        blr.plot.fit(post, x, line, ax=ax)


def test_intervals(post, ax):
    blr.plot.coefficients(post, ["a", "b"], output=0, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b"]
    blr.plot.groups(jax.tree.map(lambda a: np.stack([a] * 3), post), 1, output=0, ax=ax)
    expected = np.transpose([end[:, 0] for end in post.interval()])
    one, many = (np.array(bars.get_segments())[..., 0] for bars in ax.collections)
    np.testing.assert_allclose(one, expected)
    np.testing.assert_allclose(many, [expected[1]] * 3)


def test_masks_and_units_are_not_stripped(post, ax):
    class Quantity(np.ndarray):
        unit = "km"

    masked = np.ma.array(x, mask=x == 0)
    blr.plot.fit(post, x, line, data=(x, masked), output=0, ax=ax)
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), [1, -1, np.nan, 2])
    with pytest.raises(ValueError, match="x has masked points"):
        blr.plot.fit(post, masked, line, output=0, ax=ax)
    with pytest.raises(TypeError, match="x has the unit km"):
        blr.plot.fit(post, x.view(Quantity), line, output=0, ax=ax)


def test_x_may_be_dates_that_the_features_convert(post, ax):
    days = np.arange(4).astype("M8[D]")
    features = lambda t: line((t - days[0]) / np.timedelta64(1, "D"))
    blr.plot.fit(post, days, features, data=(days, x), output=0, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), days)
