"""Results with any of their options, as versions 2 and 3 stored them, answer all that they did."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr

from ..stored_options import HERE, answers

FOLDERS = (
    *("version2/options", "version2/extended"),
    *("version3/kinds", "version3/shared", "version3/marginals", "version3/mixed"),
    *("version3/drifts", "version3/noises"),
)
FILES = [
    f"{folder}/{path.name}" for folder in FOLDERS for path in sorted((HERE / folder).iterdir())
]


@pytest.mark.parametrize("file", FILES)
def test_it_answers_as_it_did_and_can_be_stored_again(file, tmp_path):
    path = HERE / file
    for word, module in {"polars": "polars", "layer": "flax.nnx"}.items():
        if word in path.stem:
            pytest.importorskip(module, exc_type=ImportError)
    if path.suffix == ".npz":
        blr.save(tmp_path / "file", value := blr.load(path))
        twin = blr.load(tmp_path / "file")
    else:
        twin = pickle.loads(pickle.dumps(value := pickle.loads(path.read_bytes())))
    with np.load(f"{path.parent}_expected.npz") as archive:
        names = [name for name in archive if name.startswith(f"{path.stem}/")]
        expected = {name.partition("/")[2]: archive[name] for name in names}
    assert expected
    if path.stem.startswith("groups") and not expected["prior cov"].ndim:  # a scalar prior's
        expected["prior cov"] = np.diag([expected["prior cov"]] * 3)
    for given in answers(path.stem, value), answers(path.stem, twin):
        for name, a in expected.items():
            if a.dtype.kind != "f":
                assert_array_equal(given[name], a, name)
            else:
                rtol, atol = (2e-6, 0) if a.dtype == np.float32 else (1e-9, 1e-12)
                if name.startswith("residuals"):  # they search for the maximum again
                    rtol, atol = 1e-5, 1e-6
                if name == "draw":  # its normals round differently in each JAX, by a share of an SD
                    atol = rtol * expected["std"].max()
                pooled_spread = "population mean" in given and name != "totals mean"
                if file.startswith("version2") and name.startswith("totals") and pooled_spread:
                    rtol = 0.011  # version 2 approximated the covariances between pooled groups
                assert_allclose(given[name], a, rtol, atol, err_msg=name)
