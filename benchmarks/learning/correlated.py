"""What correlated outputs gain on a vector autoregression of the US economy.

python -m benchmarks.learning.correlated    # needs statsmodels

Each quarter is forecast from those before it, by models that are learned again every time.
"""

import jax
import numpy as np
from statsmodels.datasets import macrodata

import jaxblr as blr

LAGS, FIRST_FORECAST = 2, 80
GROWING = ["realgdp", "realcons", "realinv", "realgovt", "realdpi", "cpi", "m1"]


def autoregression(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lagged = [series[LAGS - lag : -lag] for lag in range(1, LAGS + 1)]
    return np.column_stack([np.ones(len(series) - LAGS), *lagged]), series[LAGS:]


def score(X: np.ndarray, Y: np.ndarray, correlated: bool) -> float:
    """The mean log density of a quarter."""
    # The intercept is flat, and the other weights are alike in units of their columns.
    prior = blr.Prior(0, np.append(np.inf, 1 / X[:FIRST_FORECAST, 1:].std(0)))

    def forecast(t: int) -> float:
        learned = blr.learn(X, Y, prior, mask=np.arange(len(X)) < t, correlated=correlated)
        blr.check(learned)
        return float(blr.predict(learned.posterior, X[t, None]).log_prob(Y[t, None]).sum())

    return float(np.mean([forecast(t) for t in range(FIRST_FORECAST, len(X))]))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    table = macrodata.load_pandas().data
    growth = 100 * np.diff(np.log(table[GROWING]), axis=0)
    changes = np.diff(table[["tbilrate", "unemp"]], axis=0)
    print("series  independent  correlated  gain, in nats a row")
    for series in growth[:, :3], np.hstack([growth, changes]):
        apart, joint = (score(*autoregression(series), correlated) for correlated in (False, True))
        print(f"{series.shape[1]:6} {apart:12.3f} {joint:11.3f} {joint - apart:5.3f}")
