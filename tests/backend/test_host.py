"""Eager calls: NumPy's arrays are read in place, and Ctrl-C stops the work."""

from collections import Counter

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import host, padding

from ..problems import assert_matches, ordinary
from .test_native import python

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("x64")]


def placed(a, offset):
    """A copy that begins so many entries after a boundary, with NaN all around it."""
    room = np.full(a.size + 64, np.nan, a.dtype)
    start = -room.ctypes.data % 64 // a.itemsize + offset
    room[start : start + a.size] = a.ravel()
    return room[start : start + a.size].reshape(a.shape)


@pytest.mark.parametrize("dtype, offset", [("float64", 2), ("float64", 7), ("float32", 15)])
def test_an_array_is_read_in_place_wherever_it_begins(dtype, offset, monkeypatch):
    monkeypatch.setattr(host, "_LEAST_BYTES", 2**10)
    X, y = ordinary(50_001, 3, dtype=dtype)
    X, y = placed(X, offset), placed(y, 1)
    assert host.spares_a_copy(X) and host.spares_a_copy(y) and not host.spares_a_copy(X[::2])
    expected, prior = reference.fit(X, y, 0, 1, 0.5), blr.Prior()
    copied = blr.learn(*jax.device_put((X, y)))
    posts = blr.fit(X, y, prior, 0.5), blr.condition(blr.summarize(X, y), prior, 0.5)
    updated, learned = blr.update(blr.init(3, prior, 0.5, dtype=dtype), X, y), blr.learn(X, y)
    X[:], y[:] = np.nan, np.nan  # no result may still be reading them
    for post in (*posts, updated):
        assert_matches(post, expected, 1e-9 if dtype == "float64" else 1e-4)
    assert_allclose(learned.posterior.mean, copied.posterior.mean, 1e-6)


def test_a_frequent_length_predicts_the_same(monkeypatch):
    for name, value in {"_CALLS_TO_REPAY": 2, "_calls": Counter(), "_frequent": set()}.items():
        monkeypatch.setattr(padding, name, value)
    X, y = ordinary(21, 3)
    post = blr.fit(X, y, blr.Prior(), 0.5, noise_dof=3)
    first, *_, last = (blr.predict(post, X, weights=np.arange(21.0)) for _ in range(4))
    assert padding._frequent == {21}
    jax.tree.map(assert_array_equal, first, last)


INTERRUPTED = """
import os, signal, sys, threading, time
import numpy as np
import jaxblr as blr

rng = np.random.default_rng(0)
X, y = rng.normal(size=(8, 600, 900)), rng.normal(size=(8, 600))
square = rng.normal(size=(3000, 3000))
call = {
    "ard": lambda: blr.learn(X[0], y[0], scale_mode="ard"),
    "batch": lambda: blr.learn_batch(X, y, scale_mode="ard"),
    "rotation": lambda: blr.learn(square[1:], square[0, 1:]),
}[sys.argv[1]]

def press():
    while time.process_time() < start + 6:  # by then the kernels are at work
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
start = time.process_time()
threading.Thread(target=press, daemon=True).start()
try:
    call()
except KeyboardInterrupt:
    print("heard" if time.process_time() < start + 10 else "late")
    # What is left is counted in the processor's time, so that a busy machine changes nothing.
    heard, before = time.process_time(), -1
    while time.process_time() - before > 0.02 and time.process_time() < heard + 4:
        before = time.process_time()
        time.sleep(0.5)
    print("idle" if time.process_time() < heard + 4 else "busy")
print("then", blr.fit([[1.0]], [2.0], blr.Prior(), 1.0).mean)
"""


@pytest.mark.slow
@pytest.mark.parametrize("job", ["ard", "batch", "rotation"])
def test_ctrl_c_ends_the_work_and_spares_the_next_call(job):
    printed = python(INTERRUPTED, job)
    assert "heard\nidle\nthen [1.]" in printed, printed
