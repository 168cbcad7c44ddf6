"""The core functions match the columns of data frames by name."""

import pickle

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from jaxblr.sklearn import BayesianLinearRegressor

from ..problems import ordinary

X, Y = ordinary(20, 3, (2,))
y, PRIOR = Y[:, 0], blr.Prior()
COLUMNS = dict(zip("abc", X.T))


@pytest.fixture(params=["pandas", "polars", "arrow"])
def frame(request):
    make = pa.table if request.param == "arrow" else pytest.importorskip(request.param).DataFrame
    return lambda names: make({name: COLUMNS.get(name, y) for name in names})


def test_another_order_gives_the_same_result(frame, tmp_path):
    fitted = blr.fit(frame("abc"), y, PRIOR, 1.0)
    blr.save(tmp_path / "post.npz", fitted)
    pooled = blr.learn_pooled(blr.summarize_groups(frame("abc"), y, np.arange(20) % 4, 4))
    for post in [
        fitted,
        blr.load(tmp_path / "post.npz"),
        pickle.loads(pickle.dumps(fitted)),
        blr.learn(frame("abc"), y).posterior,
        blr.condition(blr.summarize_stream([(frame("abc"), y), (frame("bca"), y)]), PRIOR, 1.0),
        blr.update(blr.init(3, PRIOR, 1.0), frame("abc"), y),
        pooled.posterior[0],
    ]:
        for names in "cab", "czab":
            assert_allclose(blr.predict(post, frame(names)).mean, X @ post.mean, atol=1e-5)
        assert_allclose(blr.update(post, X=frame("cab"), y=y).mean, blr.update(post, X, y).mean)


def test_outputs_go_by_name_too():
    outputs = pd.DataFrame(Y, columns=["u", "v"])
    post = blr.fit(X, outputs, PRIOR, 1.0)
    assert_allclose(blr.update(post, X, outputs[["v", "u"]]).mean, blr.update(post, X, Y).mean)
    model = BayesianLinearRegressor().fit(X[:9], outputs[:9])
    model.partial_fit(X[9:], outputs[9:][["v", "u"]])
    assert_allclose(model.coef_, BayesianLinearRegressor().fit(X, Y).coef_, 1e-5)


def test_other_names_raise(frame):
    with pytest.raises(ValueError, match=r"not so \['c'\].*np.asarray\(X_new\)"):
        blr.predict(blr.fit(frame("abc"), y, PRIOR, 1.0), frame("abz"))
    with pytest.raises(ValueError, match="in one order"):
        blr.merge(blr.summarize(frame("abc"), y), blr.summarize(frame("cab"), y))


def test_an_intercept_keeps_the_names(frame):
    A = blr.features.with_intercept(frame("abc"))
    post = blr.fit(A, y, PRIOR, 1.0)
    found = blr.predict(post, blr.features.with_intercept(frame("cab")))
    assert_allclose(found.mean, jax.jit(blr.predict)(post, A).mean, atol=1e-5)
    assert_allclose(blr.predict(post, A[:, ::-1]).mean, A[:, ::-1] @ post.mean, atol=1e-5)
