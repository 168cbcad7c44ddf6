"""Every kind of result that commit c367023 could store opens, and gives the same numbers."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr

from ..stored_models import FOLDER, TABLE, numbers

EXPECTED = dict(np.load(FOLDER.parent / "models_expected.npz"))


def opened(name):
    path = FOLDER / name
    return blr.load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))
def test_it_gives_its_numbers_and_can_be_stored_again(name, tmp_path):
    stem, suffix = name.split(".")
    with jax.enable_x64(stem.startswith("float64")):
        value = opened(name)
        if suffix == "npz":
            blr.save(tmp_path / name, value)
        twin = blr.load(tmp_path / name) if suffix == "npz" else pickle.loads(pickle.dumps(value))
        for found in numbers(value), numbers(twin):
            assert f"{stem}/{len(found)}" not in EXPECTED
            for j, a in enumerate(found):
                expected = EXPECTED[f"{stem}/{j}"]
                rtol = 2e-6 if expected.dtype == np.float32 else 1e-9
                if stem.startswith("table") and value._options.pool and j == len(found) - 2:
                    # Of the totals, version 2 approximated the covariances between the groups.
                    assert_allclose(a[:, 0], expected[:, 0], rtol)
                    rtol = 0.011
                assert_allclose(a, expected, rtol, strict=True, err_msg=f"number {j}")


def test_a_model_with_the_withdrawn_noise_goes_on_with_independent_ones():
    model, twice = opened("table_per_group.npz"), pd.concat([TABLE, TABLE])
    expected = blr.fit_table(twice, "y ~ x", by="g", noise="independent")
    assert_allclose(model.update(TABLE).predict(TABLE), expected.predict(TABLE), 1e-6)
    assert np.isfinite(model.residuals(TABLE).z).all()
    with pytest.raises(ValueError, match="noise must be one of 'shared', 'independent'"):
        blr.fit_table(TABLE, "y ~ x", by="g", noise="per_group")
