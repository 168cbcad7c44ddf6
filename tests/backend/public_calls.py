"""A call of each public JAX function, in each form that its result takes, on valid input."""

from types import SimpleNamespace

import jax
import numpy as np

import jaxblr as blr


def arguments(n=21, device=None):
    """Every array that the calls take, on a device. With one named, they are committed to it."""
    rng = np.random.default_rng(n)
    X, wide, many = (rng.normal(size=shape) for shape in [(n, 3), (n, 1024), (n, 48)])
    Y = X @ rng.normal(size=(3, 2)) + rng.normal(size=(n, 2))
    arrays = {
        "X": X, "Y": Y, "y": Y[:, 0], "candidates": X**2, "wide": wide, "many": many,
        "outputs": rng.normal(size=(n, 64)), "sigmas": np.linspace(1, 2, 64), "sigma": 0.7,
        "weights": np.arange(n) % 5 / 2, "counts": np.arange(n) % 3 + 1.0, "cov": np.eye(3) + 0.5,
        "flat": [np.inf, 1, 0], "factor": 0.9,
        "Xs": np.stack([X, -X, 2 * X]), "ys": np.stack([*Y.T, Y.sum(1)]), "row": X[0],
    }  # fmt: skip
    arrays = {name: np.asarray(a, np.float32) for name, a in arrays.items()}
    arrays["mask"], arrays["group"] = np.arange(n) != 1, np.arange(n, dtype=np.int32) % 3
    arrays["gaps"], arrays["many_gaps"] = np.eye(n, 2) == 0, np.eye(n, 64) == 0
    arrays["holed"] = np.where(arrays["mask"], arrays["y"], np.nan)
    return SimpleNamespace(**jax.device_put(arrays | {"key": jax.random.key(0)}, device))


def plain(a):
    return blr.fit(a.X, a.y, blr.Prior(), 0.7)


def student(a):
    return blr.fit(a.X, a.Y, blr.Prior(0, a.flat), a.sigma, noise_dof=3, weights=a.weights)


def joint(a):
    return blr.fit(a.X, a.Y, blr.Prior(), a.sigma, noise_dof=3.0, correlated=True)


def heavy(a):
    return blr.learn(a.X, a.y, tails="student")


def grouped(a):
    return blr.summarize_groups(a.X, a.y, a.group, 3)


def batch(a):
    return blr.fit_batch(a.Xs, a.ys, blr.Prior(), a.sigma)


def slope(function):
    """In X, and under `jit`, since an eager `jax.grad` sends its own seed to the device."""
    compiled = jax.jit(jax.grad(function))
    return lambda a: compiled(a.X, a.y)


# These compile little but kernels.
QUICK = {
    "fit": plain,
    "student": student,
    "masked NaN": lambda a: blr.fit(a.X, a.holed, blr.Prior(), a.sigma, mask=a.mask),
    "predict": lambda a: blr.predict(student(a), a.X, weights=a.counts),
    "update": lambda a: blr.update(blr.init(3, blr.Prior(), 0.7), a.X, a.y),
    "flat start": lambda a: blr.update(blr.init(3, blr.Prior(0, a.flat), 1, noise_dof=0), a.X, a.y),
    "summaries": lambda a: blr.merge(blr.discount(blr.summarize(a.X, a.y), 0.9), grouped(a)[1]),
    "condition": lambda a: blr.condition(blr.merge(grouped(a), axis=0), blr.Prior(), a.sigma),
    "learn": lambda a: blr.learn(a.X, a.y),
    "screen": lambda a: blr.screen(a.X, a.y, a.candidates, blr.Prior(), 0.7, noise_dof=3),
    "rolling": lambda a: blr.rolling(a.X, a.y, blr.Prior(), a.sigma, window=5),
    "vmap": lambda a: jax.vmap(lambda X, y: blr.fit(X, y, blr.Prior(), 0.7))(a.Xs, a.ys),
    "grad": slope(lambda X, y: blr.log_evidence(X, y, blr.Prior(), 0.7)),
    "fit_batch": batch,
}
SLOW = {
    "one row": lambda a: blr.predict(joint(a), a.row),
    "from_cov": lambda a: blr.Prior.from_cov(0.0, a.cov),
    "from_root": lambda a: blr.Prior.from_root(0.0, a.cov),
    "from_precision": lambda a: blr.Prior.from_precision(0.0, a.cov),
    "counts": lambda a: blr.fit(a.X, a.y, blr.Prior(), a.sigma, counts=a.counts),
    "gaps": lambda a: blr.fit(a.X, a.Y, blr.Prior(), a.sigma, noise_dof=3, mask=a.gaps),
    "spectral": lambda a: blr.fit(a.many, a.outputs, blr.Prior(), a.sigmas),
    "deferred": lambda a: blr.fit(a.many, a.outputs, blr.Prior(), a.sigma, mask=a.many_gaps),
    "wide": lambda a: blr.fit(a.wide, a.y, blr.Prior(), a.sigma),
    "correlated": joint,
    "correlated summary": lambda a: blr.summarize(a.X, a.Y, correlated=True),
    "correlated predict": lambda a: blr.predict(joint(a), a.X),
    "correlated loo": lambda a: blr.loo(joint(a), a.X, a.Y),
    "loo": lambda a: blr.loo(plain(a), a.X, a.y),
    "predict_cov": lambda a: blr.predict_cov(plain(a), a.X),
    "sample": lambda a: blr.sample(a.key, plain(a), (2,)),
    "sample_predictive": lambda a: blr.sample_predictive(a.key, plain(a), a.X, (2,)),
    "kl": lambda a: blr.kl(plain(a), blr.Prior()),
    "drift": lambda a: blr.discount(blr.drift(plain(a), blr.Prior(0, 0.1)), a.factor),
    "smoothed": lambda a: blr.rolling(
        a.X, a.y, blr.Prior(), a.sigma, drift=blr.Prior(0, 0.1), elapsed=a.counts
    ),
    "discounted": lambda a: blr.rolling(a.X, a.y, blr.Prior(), 0.7, discount=a.factor, mask=a.mask),
    "ard": lambda a: blr.learn(a.X, a.y, scale_mode="ard"),
    "learn outputs": lambda a: blr.learn(a.X, a.Y),
    "learn correlated": lambda a: blr.learn(a.X, a.Y, correlated=True),
    "learn wide": lambda a: blr.learn(a.wide, a.y),
    "blocks": lambda a: blr.learn(a.X, a.y, blocks=np.array([0, 0, 1]), integrate=False),
    "tails": heavy,
    "tails predict": lambda a: blr.predict(heavy(a).posterior, a.X),
    "learn_from_summary": lambda a: blr.learn_from_summary(blr.summarize(a.X, a.y)),
    "learn_pooled": lambda a: blr.learn_pooled(grouped(a)),
    "learn grad": slope(lambda X, y: blr.learn(X, y).sigma_y),
    "predict grad": slope(lambda X, y: blr.predict(blr.fit(X, y, blr.Prior(), 1), X).std.sum()),
    "learn_batch": lambda a: blr.learn_batch(a.Xs, a.ys),
    "predict_batch": lambda a: blr.predict_batch(batch(a), a.Xs),
    "summarize_stream": lambda a: blr.summarize_stream([(a.X, a.y), (a.X, a.y)]),
}
CALLS = QUICK | SLOW


def readings(result):
    """For each public property and method of a result, and of those in it, a call that reads it."""
    if not hasattr(result, "_batch_shape"):
        return {}
    calls = {"repr": lambda: repr(result)}
    if result._batch_shape:
        calls["member"] = lambda: result[1]
    if hasattr(type(result), "status") or "status" in vars(result):
        calls["check"] = lambda: blr.check(result)
    absent = {"noise_cov": not hasattr(result, "_noise"), "smoothed": not vars(result).get("_step")}
    for name in dir(type(result)):
        if name.startswith("_") or absent.get(name):
            continue
        if isinstance(getattr(type(result), name), property):
            calls[name] = lambda name=name: getattr(result, name)
        elif name in ("log_prob", "cdf"):
            calls[name] = lambda name=name: getattr(result, name)(result.mean)
        elif name == "interval":
            calls[name] = result.interval
    for name, part in vars(result).items():
        if not name.startswith("_"):
            calls |= {f"{name}.{key}": call for key, call in readings(part).items()}
    return calls
