"""The examples, the snippets in the docs and the benchmark all run and agree with the library."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.model import fit as benchmark

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(name):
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


def test_learning(example):
    found = example("learning")
    learned = found["learned"]
    np.testing.assert_allclose(found["path"][-1], [learned.prior.scale[1], learned.sigma_y], 1e-3)
    assert found["degree"] == 3 and {"noise 1", "noise 2"} <= set(found["dropped"])


def test_pooling(example):
    errors = example("pooling")["errors"]
    assert errors["pooled"] < 0.9 * errors["alone"]


def test_co2(example):
    found = example("co2")
    assert found["learned"].converged and 0.25 < found["learned"].sigma_y < 0.5
    assert 5.5 < np.ptp(found["season"].mean) < 7.5  # NOAA gives about 6.5 ppm
    assert 0.93 < found["inside"].mean() < 0.97


def test_okun(example):
    found = example("okun")
    assert found["paths"]["drifting"].log_evidence > found["paths"]["constant"].log_evidence
    assert 0.9 < found["inside"].mean() < 0.99


# embedding.md runs beside its examples, since it needs Flax.
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text() and page.stem != "embedding"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_snippets(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_docstrings():
    paths = [path for path in (ROOT / "jaxblr").rglob("*.py") if ">>>" in path.read_text()]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and all(result.attempted and not result.failed for result in results)


@pytest.mark.parametrize("shared", [False, True])
def test_the_baselines_compute_what_the_library_does(x64, shared):
    row = benchmark.speed(benchmark.Case((5, 9, 2), shared=shared), "float64", 1, with_torch=False)
    assert float(row["error"]) < 1e-9 and float(row["textbook error"]) < 1e-9
