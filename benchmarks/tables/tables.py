"""Time `fit_table` and `rolling_table` against statsmodels' formulas, and measure the memory.

python -m benchmarks.tables.tables
"""

import threading
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.regression.rolling import RollingOLS

import jaxblr as blr

from ..model import rolling
from ..timing import contest, first_call, main, row


def data(n, numbers, groups=1):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"x{j}": rng.normal(size=n) for j in range(numbers)}, copy=False)
    table["kind"] = pd.Categorical.from_codes(rng.integers(3, size=n), list("abc")).astype(str)
    return table.assign(y=table.x0 + rng.normal(size=n), g=np.arange(n) % groups, t=np.arange(n))


def with_peak(function):
    """The seconds that a call takes, and the most megabytes that it adds to the process."""
    resident = lambda: int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6
    seen, start = [resident()], time.perf_counter()
    worker = threading.Thread(target=function)
    worker.start()
    while worker.is_alive():
        seen.append(resident())
        time.sleep(0.002)
    return time.perf_counter() - start, max(seen) - seen[0]


def rows(rounds):
    table = data(10_000_000, 17)
    formula = "y ~ kind + bs(x0, df=4) + " + " + ".join(f"x{j}" for j in range(1, 14))
    seconds, peak = with_peak(partial(blr.fit_table, table, formula))
    yield row("10,000,000 rows × 20 terms, first call", 1e3 * seconds) | {"peak MB": f"{peak:.0f}"}

    table, formula = data(500, 3), "y ~ x0 + x1 + x2 * kind"
    ours = first_call(lambda: blr.fit_table(table, formula))
    theirs = lambda: smf.ols(formula, table).fit()
    assert_allclose(ours.call().predict(table)["mean"], theirs().fittedvalues, atol=1e-9)
    yield contest("one regression, 500 rows × 8 terms", ours, "smf.ols", theirs, 2, 3 * rounds)

    table, formula = data(500_000, 3, 10_000), "y ~ x0 + x1 + x2"
    some = table[table.g < 50]
    theirs = lambda: [smf.ols(formula, part).fit().params for _, part in some.groupby("g")]
    ours = first_call(partial(blr.fit_table, table, formula, by="g", pool=False))
    assert_allclose(ours.call().coefficients()["mean"][:200], np.ravel(theirs()), atol=1e-9)
    work = "10,000 groups × 50 rows, alone"
    yield contest(work, ours, "smf.ols loop", theirs, 200, rounds, times=200)

    table, formula = data(20_000, 1), "y ~ C(a) * C(b)"
    table = table.assign(a=table.t % 30, b=table.t // 30 % 30).query("(7 * a + 3 * b) % 5 != 0")
    with warnings.catch_warnings(action="ignore"):  # both sides say that columns are dependent
        ours = first_call(lambda: blr.fit_table(table, formula))
        theirs = lambda: smf.ols(formula, table).fit()
        assert_allclose(ours.call().predict(table)["mean"], theirs().fittedvalues, atol=1e-9)
        yield contest("900 columns, a fifth of the cells empty", ours, "smf.ols", theirs, 0, 3)

    yield from through_time(rounds)
    for levels in 12, 20, 30, 50:
        yield varying_factor(levels)


def through_time(rounds):
    table, formula = data(500_000, 3, 200), "y ~ x0 + x1 + x2"
    first = table[table.g == 0]
    options = {"order": "t", "by": "g", "window": 250}
    ours = first_call(lambda: blr.rolling_table(table, formula, **options))
    theirs = lambda: RollingOLS.from_formula(formula, first, window=250).fit().params
    last = ours.call().coefficients().query("g == 0")["mean"][-4:]
    assert_allclose(last, theirs().iloc[-1])
    work = "rolling_table, 200 × 2,500 rows"
    yield contest(work, ours, "RollingOLS loop", theirs, 0, 3, 200)

    columns = table.assign(one=1.0)[["one", "x0", "x1", "x2", "y"]].to_numpy()
    series = columns.reshape(2500, 200, 5).swapaxes(0, 1)
    arrays = rolling.ours(*jax.device_put((series[..., :4], series[..., 4])), 250)
    assert_allclose(last, arrays.call().posterior.mean[0, -1])
    yield contest(work, ours, "rolling", arrays.call, 1 / 3, rounds)

    table = data(20_000, 1).assign(f=lambda t: np.random.default_rng(1).integers(100, size=len(t)))
    for window in None, 250, 10_000:
        job = partial(blr.rolling_table, table, "y ~ x0 + C(f)", order="t", window=window)
        seconds, peak = with_peak(job)
        work = f"rolling_table, 20,000 rows, 100 levels, window {window}"
        yield row(work, 1e3 * seconds) | {"peak MB": f"{peak:.0f}"}


def varying_factor(levels, groups=100, n=5000):
    rng = np.random.default_rng(0)
    g, f = rng.integers(groups, size=n), rng.integers(levels, size=n)
    y = rng.normal(size=groups)[g] + rng.normal(0, 0.5, (groups, levels))[g, f] + rng.normal(size=n)
    table = pd.DataFrame({"g": g, "f": f, "y": y})
    start = time.perf_counter()
    blr.check(blr.fit_table(table, "y ~ C(f)", by="g"))
    work = f"{groups} pooled groups, a factor of {levels} levels, first call"
    return row(work, 1e3 * (time.perf_counter() - start))


if __name__ == "__main__":
    main(rows)
