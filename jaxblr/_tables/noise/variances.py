"""The table of a model's variances, with the parameters of its noise."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from ..._learning.mixed import integral, sampler
from ..._learning.terms import lattice
from ..answers import Answer
from ..clock import Clock
from ..expressions import label
from ..mixed import variances as of_terms
from ..mixed.model import MixedModel
from .model import Noise
from .whitening import Whitening


def table(
    whitening: Whitening,
    best: MixedModel,
    noise: Noise,
    integrated: Noise,
    models: Sequence[MixedModel],
    level: float,
) -> Answer:
    """The estimates are those of `noise`, and the intervals those of the integral's `models`."""
    quantiles, design, heavy = integrated.quantiles, best.design, integrated.heavy
    assert quantiles is not None
    factors = np.ones(lattice.MAX_NODES)  # from the whitened noise's SD to that of the noise
    if whitening.spacing:
        phis = np.interp(special.ndtri(lattice.points(8)[:, -1]), sampler.NORMALS, quantiles[0])
        factors /= list(map(whitening.shock, np.clip(phis, 1e-12 - 1, 1 - 1e-12)))
    if heavy and whitening.table.options.sigma_y is None:
        dof = heavy.spare * heavy.dof / (heavy.dof + 3)
        factors *= np.sqrt(integral.drawn_noises(np.array(dof), dof))
    draws, weights = [], []
    for model, learned, weight in zip(models, integrated.learned, integrated.shares):
        assert learned.nodes
        draws.append(of_terms.values(model, learned.nodes))
        draws[-1][:, -1] *= factors
        weights.append(weight * learned.nodes.weights)
    values = of_terms.table(
        best, noise.learned[0], np.vstack(draws), np.concatenate(weights), level
    )
    values["estimate"][-1] /= whitening.shock(noise.phis[0])

    ends = special.ndtri((1 + level * np.array([-1, 1])) / 2)
    bounds = iter([np.interp(ends, sampler.NORMALS, each) for each in quantiles])
    rows = list[tuple]()
    if whitening.spacing and (call := design.formula.serial):
        phis = np.append(noise.phis[0], next(bounds)) ** (1 / whitening.spacing.typical)
        time = label(call.arguments[0])
        dated = design.kinds.get(time, "numbers") != "numbers"
        step = Clock(**design.constants[call.text]).in_words(dated)
        rows.append(("ar1", time, f"{step} later", *phis, None))
    for name, gamma in zip(design.names(design.formula.sigma_terms)[1:], noise.gammas[0]):
        rows.append(("sigma_formula", name, None, gamma, *next(bounds), None))
    if noise.heavy:
        rows.append(
            ("tails", "dof", None, noise.heavy.dof, *next(bounds, [noise.heavy.dof] * 2), None)
        )
    columns = zip(values.items(), np.array(rows, object).reshape(-1, len(values)).T)
    joined = {name: [*old[:-1], *new, old[-1]] for (name, old), new in columns}
    return joined | {name: np.array(joined[name], float) for name in ("estimate", "lower", "upper")}
