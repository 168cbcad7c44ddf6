"""Time `fit_batch` on more data than the device can hold, against a loop of the textbook.

python -m benchmarks.batch.streamed [--rounds N]

The data sets are the windows of one long table, so the host needs little memory for them, though
each is sent in full. A CPU has no such limit, and gets 2 GB.
"""

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxblr as blr

from .. import baselines
from ..model.fit import SCALE, SIGMA, Case, data
from ..timing import main, race, row

N, D = 256, 32


def textbook(fit, X, y):
    """In chunks of the size that suits the device. Their results stay on it."""
    length = (2**22 if jax.default_backend() == "cpu" else 2**27) // X[0].nbytes
    return [
        fit(X[i : i + length], y[i : i + length], SCALE, SIGMA) for i in range(0, len(X), length)
    ]


def rows(rounds):
    # By default JAX allows itself three quarters of a card.
    memory = jax.devices()[0].memory_stats()
    size = int((1.5 * memory["bytes_limit"] if memory else 2e9) / (4 * N * (D + 1)))
    X, y = (np.array(a[0]) for a in data(Case((1, size + N - 1, D)), "float32")[:2])
    X, y = sliding_window_view(X, N, 0).mT, sliding_window_view(y, N)

    fit = jax.jit(baselines.textbook)
    calls = {
        "ours": lambda: blr.fit_batch(X, y, blr.Prior(0.0, SCALE), SIGMA).mean[-1],
        "textbook": lambda: textbook(fit, X, y)[-1][0][-1],
    }
    last = {}  # keeping the answers spares another pass over the data
    timed = {name: lambda name=name: last.update({name: np.array(calls[name]())}) for name in calls}
    race(timed, 1, settle=0)  # to compile
    ms = race(timed, min(rounds, 3), settle=0)
    np.testing.assert_allclose(last["ours"], last["textbook"], atol=0.01 * SCALE)
    work = f"fit_batch, {size:,} × {N} × {D}, {(X.nbytes + y.nbytes) / 1e9:.0f} GB"
    yield row(work, ms["ours"], "textbook", ms["textbook"], 1)


if __name__ == "__main__":
    main(rows)
