"""The examples, the guide and the benchmark of jaxblr inside larger programs, at small sizes."""

import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density

from benchmarks import embed, reference, timing
from benchmarks.model import training

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(name):
        monkeypatch.setenv("MPLBACKEND", "agg")
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path), "--small"])
        variables = runpy.run_path(str(DOCS / "examples" / f"{name}.py"))
        assert (tmp_path / f"{name}.png").stat().st_size
        return variables

    return run


@pytest.mark.parametrize("library", ["flax", "equinox"])
def test_last_layer(example, library):
    if library == "flax":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    found = example(f"last_layer_{library}")
    assert found["losses"][-1] < found["losses"][0] - 0.3
    assert found["rmse"] < 0.7 and 0.9 < found["inside"][found["test"]].mean() < 0.99


def test_meta_learning(example):
    found = example("meta_learning")
    before, after = found["before"], found["after"]
    assert all(after[shots] > before[shots] + 0.3 for shots in (0, 2, 5))
    assert after[0] + 0.5 < after[2] < after[5] - 0.2
    assert all(0.92 < inside < 0.98 for inside in found["coverage"].values())
    assert_allclose(found["sigma"], found["SIGMA"], rtol=0.15)


def test_thompson(example):
    found = example("thompson")
    regret, guesses = found["regrets"]["Thompson sampling"], np.asarray(found["guesses"])
    assert regret[-1] - regret[-501] < 0.15 * 500  # chance is wrong nine times in ten
    X, digits = found["contexts"][found["order"]], found["digits"][found["order"]]
    truth = reference.fit(X, digits == 3, 0, 0.1, 0.25, mask=guesses == 3)
    assert_allclose(found["arms"][3].mean, truth.mean, atol=1e-6)


def test_drift(example):
    found = example("drift")
    assert found["errors"][0.97] < found["errors"][1.0] / 2
    weights = 0.97 ** np.arange(found["STEPS"])[::-1]
    truth = reference.fit(found["X"], found["y"], 0, 2, found["SIGMA"], weights=weights)
    assert_allclose(found["posts"][-1].mean, truth.mean, rtol=1e-5)
    assert_allclose(found["posts"][-1].std, truth.scale, rtol=1e-5)


def test_nuts_gives_the_posterior_of_the_uncollapsed_model(example):
    found = example("nuts")

    def uncollapsed():
        rate = numpyro.sample("rate", dist.LogNormal(0, 1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        w = numpyro.sample("w", dist.Normal(0, 5).expand([found["CURVES"], 2]))
        mean = w[:, :1] + w[:, 1:] * jax.numpy.exp(-rate * found["t"])
        numpyro.sample("y", dist.Normal(mean, sigma).mask(found["observed"]), obs=found["y"])

    @jax.jit
    def infer(key):
        mcmc = MCMC(NUTS(uncollapsed), num_warmup=500, num_samples=3000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    ours = found["draws"] | {"w": found["w"]}
    for name, theirs in infer(jax.random.key(0)).items():
        a, b = np.asarray(ours[name]), np.asarray(theirs)
        error = b.std(0) * np.sqrt(sum(1 / effective_sample_size(c[None]) for c in (a, b)))
        assert (abs(a.mean(0) - b.mean(0)) < 4 * error).all()
        assert (abs(a.std(0) - b.std(0)) < 4 * error).all()


def test_the_guide():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    found = {}
    snippets = re.findall(r"```python\n(.*?)```", (DOCS / "embedding.md").read_text(), re.DOTALL)
    exec("\n".join(snippets), found)
    assert found["w"].shape == (2, 6, 3)
    trace = lambda: log_density(found["model"], (), {}, {"scale": 1.0, "sigma": 0.3})[0]
    assert jax.eval_shape(trace).shape == ()


def test_the_baselines_compute_what_the_library_does(x64, monkeypatch):
    """Each part of the benchmark asserts that before it times anything."""
    monkeypatch.setattr(embed, "race", lambda calls, rounds: dict.fromkeys(calls, 1.0))
    rows = embed.bandit_step(1, steps=20, d=2) + embed.growth(1, steps=3, widths=(1, 2))
    assert len(embed.table(rows).splitlines()) == 2 + 3
    monkeypatch.setattr(timing, "race", embed.race)
    assert training.evidence_gradient((1, 20, 3), 0, 1, "float64")["baseline"] == "textbook"
