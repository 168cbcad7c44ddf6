"""How often the default 95% intervals of a mixed model hold, when a factor has few levels.

python -m benchmarks.tables.coverage [--rounds 1000]
"""

import itertools

import numpy as np
import pandas as pd

import jaxblr as blr

from ..timing import command_line, table

FORMULAS = {"crossed": "y ~ x + w + (1 | a) + (1 | b)", "nested": "y ~ x + w + (1 | a/b)"}


def trial(kind: str, levels: int, sd: float, rng: np.random.Generator) -> dict[str, float]:
    """a has so many levels and this SD, in noise SDs. w is constant within them, and b has 6."""
    a, b, _ = np.indices((levels + 1, 6, 2)).reshape(3, -1)
    x, w, effects = (
        rng.normal(size=len(a)),
        rng.normal(size=levels + 1),
        sd * rng.normal(size=levels + 1),
    )
    inner = 0.7 * rng.normal(size=(levels + 1, 6))
    mean = 1 + x - w[a] + effects[a] + inner[a if kind == "nested" else 0, b]
    rows = pd.DataFrame({"y": mean + rng.normal(size=len(a)), "x": x, "w": w[a], "a": a, "b": b})
    new = a == levels
    model = blr.fit_table(rows[~new], FORMULAS[kind])
    holds = lambda answer, truth: ((answer.lower < truth) & (truth < answer.upper)).to_numpy()
    return {
        **dict(zip(("intercept", "within", "between"), holds(model.coefficients(), [1, 1, -1]))),
        "effects": holds(model.effects("a"), effects[:-1]).mean(),
        "new level's mean": holds(model.predict(rows[new], latent=True), mean[new]).mean(),
        "new level's rows": holds(model.predict(rows[new]), rows.y[new]).mean(),
        "SD": holds(model.variances()[:1], sd)[0],
    }


def coverage(kind: str, levels: int, sd: float, rounds: int) -> pd.Series:
    rng = np.random.default_rng([levels, int(10 * sd), len(kind)])
    return pd.DataFrame([trial(kind, levels, sd, rng) for _ in range(rounds)]).mean()


if __name__ == "__main__":
    rounds, rows = command_line(rounds=1000).parse_args().rounds, []
    for kind, levels, sd in itertools.product(FORMULAS, (4, 8), (0.5, 1, 3)):
        shares = {name: f"{100 * a:.1f}" for name, a in coverage(kind, levels, sd, rounds).items()}
        rows.append({"design": kind, "levels": str(levels), "SD of a": f"{sd:g}", **shares})
    print(table(rows))
