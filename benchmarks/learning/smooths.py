"""Time an additive model against mgcv's REML fit with the same basis and penalties.

python -m benchmarks.learning.smooths    # needs Rscript with mgcv
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.linalg import block_diag

import jaxblr as blr

from ..timing import begin, first_call, race, row, table

# What `figures` gives, from mgcv 1.9 by way of `by_mgcv(400)`.
MGCV_ON_400_ROWS = [-312.08518, 0.24963565, 2.7912444, 7.7923966, 14.361393]
MGCV_ON_400_ROWS += [1.4689751, 7.5815336, 0.09059223, 0.10395067]

MGCV = """
suppressMessages(library(mgcv))
read <- function(name) unname(as.matrix(read.table(file.path(commandArgs(TRUE)[1], name))))
X <- read("X"); y <- read("y")[, 1]; penalties <- list(X = lapply(c("0", "1", "2"), read))
fit <- function() gam(y ~ X - 1, paraPen = penalties, method = "REML")
model <- fit()
seconds <- median(replicate(7, system.time(fit())[["elapsed"]]))
first <- predict(model, list(X = X[1:2, ]), se.fit = TRUE)
cat(sprintf("%.8g", c(seconds, -model$gcv.ubre, model$sig2, model$sp, first$fit, first$se.fit)))
"""


def additive_model(n):
    """An intercept and three P-splines of 13 columns: X, y, each one's penalty, and the blocks."""
    rng, knots = np.random.default_rng(0), np.linspace(0, 1, 12)
    x = rng.uniform(size=(3, n))
    y = np.sin(6 * x[0]) + np.exp(2 * x[1]) + 4 * (x[2] - 0.5) ** 2 + 0.5 * rng.normal(size=n)
    columns, penalties = [np.ones((n, 1))], []
    for j, basis in enumerate(blr.features.bspline(a, knots) for a in x):
        Z = blr.features.sum_to_zero(basis)
        columns.append(basis @ Z)
        penalty = np.asarray(Z.T @ blr.features.difference_penalty(14) @ Z)
        penalties.append(
            block_diag(np.zeros((1, 1), Z.dtype), np.kron(np.diag(np.arange(3) == j), penalty))
        )
    return np.hstack(columns), y, penalties, np.repeat([0, 1, 2], [14, 13, 13])


def figures(learned, X):
    """The REML criterion, the noise, the smoothing parameters, and two fits with their SDs."""
    pred, variance = blr.predict(learned.posterior, X[:2]), learned.sigma_y**2
    parts = learned.log_evidence, variance, variance / learned.block_scales**2
    return np.hstack([*parts, pred.mean, pred.latent_std])


def by_mgcv(n):
    """The seconds that a fit takes, and its figures."""
    X, y, penalties, _ = additive_model(n)
    with tempfile.TemporaryDirectory() as folder:
        for name, a in ("X", X), ("y", y), *enumerate(penalties):
            np.savetxt(Path(folder, str(name)), a)
        printed = subprocess.check_output(["Rscript", "-", folder], input=MGCV, text=True)
    seconds, *found = map(float, printed.split())
    return seconds, found


if __name__ == "__main__":
    begin()
    X, y, penalties, blocks = additive_model(5000)
    prior = lambda: blr.Prior.from_precision(0.0, sum(penalties))
    # mgcv takes the smoothing parameters as known.
    ours = first_call(lambda: blr.learn(X, y, prior(), blocks=blocks, integrate=False))
    seconds, expected = by_mgcv(5000)
    np.testing.assert_allclose(figures(ours.call(), X), expected, 1e-3)
    found = row("three smooths, 5,000 rows", race({"": ours.call}, 7)[""], "mgcv", 1e3 * seconds, 1)
    print(table([found | {"compile s": f"{ours.seconds:.1f}"}]))
