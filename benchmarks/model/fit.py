"""Time the posterior with its evidence against the baselines, and print a table.

python -m benchmarks.model.fit [speed | large | limits]
"""

import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxblr as blr

from .. import baselines, reference
from ..timing import begin, command_line, compiled, race, table

SCALE, SIGMA = 2.0, 0.5
DTYPES = "float32", "float64"
CPU = jax.default_backend() == "cpu"


class Case(NamedTuple):
    shape: tuple[int, int, int]  # data sets, rows, features
    targets: tuple[float, float] = (1, 1)  # on a CPU, for each dtype, in times the fastest baseline
    shared: bool = False

    def target(self, dtype: str) -> float:
        if CPU and blr.backend() == "jax":
            return 0.8
        if CPU:
            return self.targets[DTYPES.index(dtype)]
        return 3 if self.shape[2] <= 8 else 1

    def __str__(self) -> str:
        return " × ".join(f"{n:,}" for n in self.shape) + (", one X" if self.shared else "")


SPEED = [
    Case((100_000, 32, 2), (8, 8)),
    Case((100_000, 32, 4), (8, 8)),
    Case((20_000, 100, 8), (5, 5)),
    Case((8_000, 128, 16), (4, 6)),
    Case((2_000, 256, 32), (3, 5)),
    Case((500, 512, 64), (2.5, 4)),
    Case((1, 1_000_000, 32), (1.2, 1.5)),
    Case((100_000, 32, 4), (1.2, 1.5), shared=True),
]
LARGE = [  # enough to fill a GPU
    Case((1_000_000, 32, 4)),
    Case((200_000, 100, 8)),
    Case((20_000, 256, 32)),
    Case((1, 10_000_000, 128)),
]


def data(case: Case, dtype: str):
    """X and y drawn from the model, and a mask that drops a random fifth of the rows."""
    b, n, d = case.shape
    keys = jax.random.split(jax.random.key(0), 4)
    X = jax.random.normal(keys[0], (n, d) if case.shared else (b, n, d), "float32")
    w = SCALE * jax.random.normal(keys[1], (b, 1, d), "float32")
    y = (X * w).sum(-1) + SIGMA * jax.random.normal(keys[2], (b, n), "float32")
    return X.astype(dtype), y.astype(dtype), jax.random.bernoulli(keys[3], 0.8, (b, n))


def ours(X, y, scale, sigma, mask=None):
    def one(X, y, mask):
        return blr.fit(X, y, blr.Prior(0.0, scale), sigma, mask=mask)

    return jax.vmap(one, (0 if X.ndim == 3 else None, 0, 0))(X, y, mask)


def arguments(X, y):
    return X, y, jnp.asarray(SCALE, X.dtype), jnp.asarray(SIGMA, X.dtype)


def rivals(args, with_torch: bool):
    calls = {"textbook": compiled(baselines.textbook, *args).call}
    if with_torch:
        import torch

        calls["PyTorch"] = partial(baselines.batched_torch, *map(torch.from_dlpack, args))
    if CPU and (not with_torch or args[0].nbytes < 2**31):  # beyond that, NumPy takes minutes
        calls["NumPy"] = partial(baselines.batched_numpy, *map(np.array, args))
    return calls


def error(mean, evidence, exact) -> tuple[float, float]:
    """The largest errors of the mean, in posterior SDs, and of the evidence, relatively."""
    mean, evidence = (np.array(a[: len(exact)].tolist()) for a in (mean, evidence))
    return (
        max(np.max(abs(m - e.mean) / e.scale) for m, e in zip(mean, exact)),
        max(abs(v / e.log_evidence - 1) for v, e in zip(evidence, exact)),
    )


def references(X, y, count: int):
    if X.size > 2**27 and X.shape[0] == 1:  # too tall for QR on the host: reduce it on the device
        Z = jnp.concatenate([X[0], y[0, :, None]], axis=1)
        R = np.linalg.qr(np.vstack([_qr(block) for block in jnp.split(Z, 10)]), mode="r")
        exact = reference.fit(R[:, :-1], R[:, -1], 0, SCALE, SIGMA)
        constant = (len(Z) - len(R)) * np.log(SIGMA * np.sqrt(2 * np.pi))
        return [exact._replace(log_evidence=exact.log_evidence - constant)]
    members = range(min(count, len(y)))
    return [reference.fit(X if X.ndim == 2 else X[i], y[i], 0, SCALE, SIGMA) for i in members]


def _qr(block):
    return jnp.linalg.qr(block.astype(float), mode="r")


def speed(case: Case, dtype: str, rounds: int, with_torch: bool) -> dict[str, str]:
    X, y, mask = data(case, dtype)
    args = arguments(X, y)
    fit, others = compiled(ours, *args), rivals(args, with_torch)
    calls = {
        "ours": fit.call,
        "read": compiled(lambda X, y: X.sum() + y.sum(), X, y).call,
        **others,
    }
    if not case.shared:  # a mask for each member would make X'X differ between them
        calls["masked"] = compiled(ours, *args, mask).call
    ms = race(calls, rounds)

    post, exact = fit.call(), references(X, y, 100)
    blr.check(post)
    errors = {name: error(*call()[::2], exact) for name, call in others.items()}
    errors["ours"] = error(post.mean, post.log_evidence, exact)
    assert errors["ours"][0] < 0.05 and errors["ours"][1] < 1e-5, errors
    if dtype == "float64":
        assert max(map(max, errors.values())) < 1e-6, errors

    names = ["textbook", *["NumPy"] * CPU, *["PyTorch"] * with_torch]
    ratio = min(ms[name] for name in others) / ms["ours"]
    target = case.target(dtype)
    return {
        "data sets × rows × features": str(case),
        "dtype": dtype,
        "ms": f"{ms['ours']:.3g}",
        **{f"× {name}": f"{ms[name] / ms['ours']:.2f}" if name in ms else "" for name in names},
        "target": f"{target:g} {'met' if ratio >= target else 'MISSED'}",
        "÷ read": f"{ms['ours'] / ms['read']:.1f}",
        "mask": f"{ms['masked'] / ms['ours'] - 1:+.0%}" if "masked" in ms else "",
        "compile s": f"{fit.seconds:.2f}",
        "peak MB": f"{fit.peak / 1e6:.0f}",
        "temp MB": f"{fit.temporary / 1e6:.0f}",
        "error": f"{errors['ours'][0]:.0e}",
        "textbook error": f"{errors['textbook'][0]:.0e}",
    }


def limits(rounds: int) -> list[dict[str, str]]:
    """Compile time at many D, and the cost of ten times the work."""
    rows = []
    for d in (1, 2, 4, 6, 8, 9, 32, 128, 1024):
        shapes = (1000, 2 * d + 16, d), (1000, 2 * d + 16), (), ()
        seconds = compiled(ours, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes)).seconds
        rows.append({"what": f"compile, D = {d:,}", "measured": f"{seconds:.2f} s", "limit": "3 s"})
    for pair in [
        ((100_000, 32, 4), (1_000_000, 32, 4)),
        ((500_000, 32, 4), (5_000_000, 32, 4)),
        ((100_000, 32, 4), (100_000, 320, 4)),
        ((2_000, 256, 32), (20_000, 256, 32)),
        ((1, 1_000_000, 32), (1, 10_000_000, 32)),
    ]:
        cases = list(map(Case, pair))
        calls = {c: compiled(ours, *arguments(*data(c, "float32")[:2])).call for c in cases}
        small, large = race(calls, rounds).values()
        what = " to ".join(map(str, cases))
        rows.append({"what": what, "measured": f"{large / small:.1f}×", "limit": "12×"})
    return rows


def main() -> None:
    parser = command_line(rounds=11)
    parser.add_argument("part", nargs="?", default="speed", choices=["speed", "large", "limits"])
    parser.add_argument("--torch", action="store_true", help="race PyTorch too")
    options = parser.parse_args()
    begin(options.instructions)
    if options.part == "limits":
        print(table(limits(options.rounds)))
        return
    rows = []
    for case in SPEED if options.part == "speed" else LARGE:
        for dtype in DTYPES:
            rows.append(speed(case, dtype, options.rounds, options.torch))
            print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
    print(table(rows))


if __name__ == "__main__":
    main()
