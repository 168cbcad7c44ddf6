"""Time jaxblr inside larger programs against what a user would write instead, and print a table.

python -m benchmarks.embed
"""

import math
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import cho_solve
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy import linalg

import jaxblr as blr
from jaxblr.numpyro import CollapsedLinear

from . import reference
from .timing import Compiled, begin, command_line, compiled, race, table

SCALE, SIGMA = 2.0, 0.5
Row = dict[str, str]


def data(n: int, d: int, dtype: str):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = X @ rng.normal(0, SCALE, d) + SIGMA * rng.normal(size=n)
    return X.astype(dtype), y.astype(dtype)


def row(work: str, ours: Compiled, figure: str, baseline: str, ratio: float, target: str) -> Row:
    return {
        "work": work,
        "jaxblr": figure,
        "baseline": baseline,
        "× baseline": f"{ratio:.2f}",
        "target": target,
        "compile s": f"{ours.seconds:.1f}",
        "peak MB": f"{ours.peak / 1e6:.1f}",
    }


def verdict(ratio: float, target: float | None) -> str:
    return "" if target is None else f"{target:g}× {'met' if ratio >= target else 'MISSED'}"


def assert_agrees(mean, truth, sds: float = 0.05) -> None:
    error = np.max(abs(np.asarray(mean) - truth.mean) / truth.scale)
    assert error < sds, error


def scan_loop(post, key, X, y):
    def step(post, turn):
        key, x, y = turn
        return blr.update(post, x[None], y[None]), blr.sample(key, post)

    post, draws = jax.lax.scan(step, post, (jax.random.split(key, len(y)), X, y))
    return post.mean, draws


def scipy_loop(X, y):
    """The textbook: keep the precision, and factor it for each draw."""
    draws, X, y = np.random.default_rng(0).normal(size=X.shape), X / SIGMA, y / SIGMA
    A, b = np.eye(X.shape[1]) / SCALE**2, np.zeros(X.shape[1])
    for i, x in enumerate(X):
        R = linalg.cholesky(A, check_finite=False)
        z = linalg.solve_triangular(R, b, trans="T", check_finite=False)
        draws[i] = linalg.solve_triangular(R, z + draws[i], check_finite=False)
        A += x[:, None] * x
        b += y[i] * x
    return np.linalg.solve(A, b), draws


def kalman_loop(X, y):
    """Keep the covariance. It needs no solves, but loses definiteness on hard problems."""
    draws = np.random.default_rng(0).normal(size=X.shape)
    mean, cov = np.zeros(X.shape[1]), SCALE**2 * np.eye(X.shape[1])
    for i, x in enumerate(X):
        draws[i] = mean + np.linalg.cholesky(cov) @ draws[i]
        along = cov @ x
        gain = along / (SIGMA**2 + x @ along)
        mean += gain * (y[i] - x @ mean)
        cov -= gain[:, None] * along
    return mean, draws


def bandit_step(rounds: int, steps: int = 10_000, d: int = 8) -> list[Row]:
    X, y = data(steps, d, "float64")
    start = blr.init(d, blr.Prior(0, SCALE), SIGMA, dtype="float64")
    ours = compiled(scan_loop, start, jax.random.key(0), jnp.asarray(X), jnp.asarray(y))
    loops = {"SciPy loop": scipy_loop, "NumPy Kalman loop": kalman_loop}
    calls = {name: partial(loop, X.astype(float), y.astype(float)) for name, loop in loops.items()}
    calls["ours"] = ours.call

    truth, before = (reference.fit(X[:n], y[:n], 0, SCALE, SIGMA) for n in (steps, steps - 1))
    for call in calls.values():
        mean, draws = call()
        assert_agrees(mean, truth)
        assert_agrees(draws[-1], before, sds=5)
    us = {name: 1e3 * ms / steps for name, ms in race(calls, rounds).items()}
    work, figure = f"sample and update under scan, D = {d}, float64", f"{us['ours']:.3g} µs"
    return [
        row(work, ours, figure, f"{name}, {us[name]:.3g} µs", ratio, verdict(ratio, target))
        for name, target in zip(loops, (25, None))
        for ratio in [us[name] / us["ours"]]
    ]


def updates(post, X, y):
    step = lambda post, row: (blr.update(post, *row), None)
    return jax.lax.scan(step, post, (X[:, None], y[:, None]))[0].mean


def refactorings(X, y):
    """The mean after each row, by a new Cholesky factor."""

    def step(state, row):
        (A, b), (x, y) = state, row
        A, b = A + jnp.outer(x, x), b + x * y
        return (A, b), cho_solve((jnp.linalg.cholesky(A), True), b)

    d = X.shape[1]
    return jax.lax.scan(step, (jnp.eye(d) / SCALE**2, jnp.zeros(d)), (X / SIGMA, y / SIGMA))[1]


def growth(rounds: int, steps: int = 50, widths=(64, 128, 256, 512)) -> list[Row]:
    calls = {}
    for d in widths:
        X, y = map(jnp.asarray, data(steps, d, "float32"))
        ours = compiled(updates, blr.init(d, blr.Prior(0, SCALE), SIGMA, dtype="float32"), X, y)
        truth, calls[str(d)] = reference.fit(X, y, 0, SCALE, SIGMA), ours.call
        assert_agrees(ours.call(), truth)
    calls["textbook"] = compiled(refactorings, X.astype(float), y.astype(float)).call
    assert_agrees(calls["textbook"]()[-1], truth)

    *us, textbook = (1e3 * ms / steps for ms in race(calls, rounds).values())
    power = np.polyfit(np.log(widths), np.log(us), 1)[0]
    work = f"one-row update, D = {', '.join(map(str, widths))}, float32"
    figure, baseline = ", ".join(f"{t:.0f}" for t in us) + " µs", f"Cholesky at D = {d}"
    target = f"D² {'met' if power < 2.25 else 'MISSED'}: D^{power:.1f}"
    return [row(work, ours, figure, f"{baseline}, {textbook:.0f} µs", textbook / us[-1], target)]


def hierarchy(form: str, X, y) -> None:
    """Each group has its own weights, drawn from a population that is to be inferred."""
    groups, _, d = X.shape
    mean = numpyro.sample("mean", dist.Normal(0, 5).expand([d]).to_event())
    scale = numpyro.sample("scale", dist.HalfNormal(2).expand([d]).to_event())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("group", groups):
        if form == "collapsed":
            numpyro.sample("y", CollapsedLinear(X, blr.Prior(mean, scale), sigma), obs=y)
            return
        if form == "centred":
            w = numpyro.sample("w", dist.Normal(mean, scale).to_event(1))
        else:
            w = mean + scale * numpyro.sample("z", dist.Normal().expand([d]).to_event())
        numpyro.sample("y", dist.Normal((X * w[:, None]).sum(-1), sigma).to_event(1), obs=y)


def chain(form: str, draws: int, key, X, y):
    """Draws of the population's parameters, warm-up included in the time."""
    kernel = NUTS(partial(hierarchy, form))
    mcmc = MCMC(kernel, num_warmup=draws // 2, num_samples=draws, progress_bar=False)
    mcmc.run(key, X, y)
    return jnp.column_stack([mcmc.get_samples()[name] for name in ("mean", "scale", "sigma")])


def chains(form: str, draws: int, keys, X, y):
    """One after another. A single chain's ESS is too noisy to compare."""
    return jax.lax.map(lambda key: chain(form, draws, key, X, y), keys)


def grouped_data(groups: int, n: int = 10):
    """An intercept and two slopes, which differ between groups by a lot, a little and barely."""
    rng = np.random.default_rng(0)
    X = np.insert(rng.normal(size=(groups, n, 2)), 0, 1, axis=2)
    w = rng.normal([1, -1, 0.5], [1, 0.3, 0.1], (groups, 1, 3))
    return jnp.asarray(X), jnp.asarray((X * w).sum(-1) + rng.normal(size=(groups, n)))


def nuts(rounds: int, groups: int = 200, draws: int = 1000) -> list[Row]:
    args = jax.random.split(jax.random.key(0), 4), *grouped_data(groups)
    forms = "collapsed", "centred", "non-centred"
    runs = {form: compiled(partial(chains, form, draws), *args) for form in forms}
    samples = {form: np.asarray(run.call()) for form, run in runs.items()}
    sizes = {form: effective_sample_size(samples[form]) for form in forms}
    ms = race({form: run.call for form, run in runs.items()}, math.ceil(rounds / 4))
    rates = {form: 1e3 * sizes[form].min() / ms[form] for form in forms}

    best = max(forms[1:], key=rates.get)
    ours, theirs = (np.concatenate(samples[form]) for form in ("collapsed", best))
    error = ours.std(0) * np.sqrt(1 / sizes["collapsed"] + 1 / sizes[best])
    assert (abs(ours.mean(0) - theirs.mean(0)) < 5 * error).all()
    work, ratio = f"NUTS, {groups} groups of 10 × 3, float64", rates["collapsed"] / rates[best]
    figure, baseline = f"{rates['collapsed']:.0f} ESS/s", f"{best}, {rates[best]:.0f} ESS/s"
    return [row(work, runs["collapsed"], figure, baseline, ratio, verdict(ratio, 5))]


def main() -> None:
    options = command_line(rounds=11).parse_args()
    rounds = options.rounds
    begin(options.instructions)
    parts = {
        "a bandit's step": bandit_step,
        "updates at several widths": growth,
        "NUTS": nuts,
    }
    rows = []
    for name, part in parts.items():
        print(f"timing {name}", file=sys.stderr, flush=True)
        rows += part(rounds)
    print(table(rows))
    print("\nESS is that of the population parameter that mixes worst, and the baseline is the")
    print("better of the centred and non-centred forms. Times include warm-up but not compilation.")


if __name__ == "__main__":
    main()
