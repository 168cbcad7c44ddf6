"""The examples, the snippets in the docs and the benchmark all run and agree with the library."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import fit as benchmark

ROOT = Path(__file__).parent.parent


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(name):
        monkeypatch.setenv("MPLBACKEND", "agg")
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        variables = runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))
        assert (tmp_path / f"{name}.png").stat().st_size
        return variables

    return run


def test_line(example):
    found = example("line")
    shrinkage = 11 / (11 + 0.05**2 / 0.2**2)
    np.testing.assert_allclose(found["post"].mean[0], shrinkage * found["y"].mean(), rtol=1e-6)


def test_curve(example):
    found = example("curve")
    np.testing.assert_allclose(found["std"] ** 2, found["latent"] ** 2 + 1, rtol=1e-5)


def test_fertility(example):
    found = example("fertility")
    assert found["mean"].shape == (219, 2) and found["empty"].sum() == 9
    assert (abs(found["mean"] - found["exact_mean"]) < 1e-3 * found["exact_std"]).all()


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_snippets(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})


@pytest.mark.parametrize("shared", [False, True])
def test_the_baselines_compute_what_the_library_does(x64, shared):
    row = benchmark.speed(benchmark.Case((5, 9, 2), shared=shared), "float64", 1, with_torch=False)
    assert float(row["error"]) < 1e-9 and float(row["textbook error"]) < 1e-9
