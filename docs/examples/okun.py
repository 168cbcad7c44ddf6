"""Okun's law, that growth lowers unemployment, with drifting coefficients on statsmodels' US data.

python okun.py [folder for the picture]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize
from statsmodels.datasets import macrodata

import jaxblr as blr
import jaxblr.plot

data = macrodata.load_pandas().data
quarters = (data.year + (data.quarter - 1) / 4).to_numpy()[1:]
X = blr.features.with_intercept(100 * np.diff(np.log(data.realgdp)))  # growth, in percent
y = np.diff(data.unemp)  # in percentage points


def filtered(logs):
    """`logs` holds the logarithms of the noise SD and of the two weights' steps."""
    step = blr.Prior(0.0, jnp.exp(logs[1:]))
    return blr.rolling(X, y, blr.Prior(0.0, 1.0), jnp.exp(logs[0]), drift=step)


loss = jax.jit(jax.value_and_grad(lambda logs: -filtered(logs).log_evidence))
best = minimize(loss, np.log([0.3, 0.03, 0.03]), jac=True, method="L-BFGS-B", tol=1e-5).x
print("noise {:.3f}, steps of the intercept {:.3f} and of the slope {:.3f}".format(*np.exp(best)))

constant = blr.learn(X, y, blr.Prior(0.0, 1.0), scale_mode="fixed")
paths = {
    "drifting": filtered(best),
    "constant": blr.rolling(X, y, constant.prior, constant.sigma_y),
}
for name, path in paths.items():
    print(f"{name}: log evidence {path.log_evidence:.1f}")

forecast = paths["drifting"].forecast
lower, upper = forecast.interval()
inside = (lower < y) & (y < upper)
print(f"{inside.mean():.0%} of the quarters are in their one-step 95% intervals")

figure, (top, bottom) = plt.subplots(2, figsize=(10, 7), sharex=True, layout="constrained")
blr.plot.path(paths["drifting"], [None, "effect of 1% growth"], time=quarters, ax=top)
blr.plot.path(paths["drifting"].smoothed, [None, "given all quarters"], time=quarters, ax=top)
top.set(title="Okun's coefficient", ylim=(-0.8, 0.3))
bottom.plot(quarters, forecast.mean, label="forecast, given that quarter's growth")
bottom.fill_between(quarters, lower, upper, alpha=0.25)
bottom.plot(quarters, y, "k.", label="observed")
bottom.set(ylabel="change of unemployment", ylim=(-1.5, 2))
bottom.legend()

picture = Path(*sys.argv[1:], "okun.png")
picture.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(picture)
print(f"wrote {picture}\n")
