"""From a table's data and its prior to the posteriors: alone, pooled, or of a given population."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._backend.padding import resized
from .._base.pair import Pair
from .._base.status import Status
from .._learning import marginal
from .._learning.groups import Groups, Pooling, require_few_correlated
from .._learning.learned import Pooled
from .._learning.population import Population
from .._model.accuracy import EPS, ORIGIN_ROUNDING, RANK_TOLERANCE
from . import dependence, estimates, evidence, given_population, table_data, table_priors, variances
from .dependence import Dependence
from .design import Design
from .estimates import Estimates, Means, OpenDirections, Separate, spread
from .evidence import WeakEvidence
from .table import Frame
from .table_data import TableData, Triangles
from .table_priors import TablePrior


class TableOptions(NamedTuple):
    """The arguments of `fit_table` or `fit_groups`, checked."""

    by: tuple[str, ...]
    pool: bool
    varying: tuple[bool, ...]  # for each column
    prior: str  # its name, or "given" for a dict, or "population" for a `Prior` of pooled groups
    sigma_y: float | None
    weights: str | None
    missing: str
    noise: str
    cov: str
    reml: bool
    default_varying: bool  # if so, more rows may change `varying`
    integrate: bool = True
    maximised: bool = False  # whether the evidence is that of the maximum, and not integrated
    tuple_labels: bool = False  # whether a label is a tuple even if `by` has one column


class TableSolution(NamedTuple):
    estimates: Estimates  # with groups, the last member is a new group
    rows: float
    sigma_y: Float[np.ndarray, "*G"]
    log_evidence: Float[np.ndarray, " G"]  # of each group alone, or one for all if they are pooled
    converged: bool
    cause: str  # the sentences that say what the rows leave open
    evidence: WeakEvidence | None  # a stored model may lack it, and one that is `maximised` does
    # Only pooled groups have these. The population is that of the maximum.
    means: Means | None = None
    population: TablePrior | None = None
    noise_dof: float | None = None


def solve(
    design: Design, options: TableOptions, keys: Frame, data: TableData, prior: TablePrior
) -> TableSolution:
    if options.prior == "population":
        return _given(design, options, keys, data, prior)

    top = data.triangle()[:, :-1]
    columns, cause = determined(top, prior, design.terms)
    kept = columns.kept
    intercept = np.eye(1, len(kept))
    origin, data = intercept[0] * data.origin, data.with_columns(kept)
    weak = table_priors.weak(prior, options.prior, design)[kept]
    with jax.enable_x64(True):
        if options.pool:
            terms = [term for term, used in zip(design.terms, kept) if used]
            solution = _pooled(terms, options, data, np.array(options.varying)[kept], weak)
        else:
            shifted = prior._replace(mean=np.where(prior.flat, 0, prior.mean - origin))
            solution = _alone(options, data.groups, shifted, kept, weak)
    solution = _widened(solution, columns, top, origin)

    fits, members = solution.estimates, np.arange(len(solution.estimates.status))
    if options.pool and not cause and (fits.status == Status.IMPROPER).all():
        cause = dependence.describe(top, design.terms)  # they may be nearly dependent
    if data.origin and prior.scale[0] > 0:  # even an exact intercept is rounded when it is added
        scale = fits.latent(members, np.broadcast_to(intercept, (len(members), len(kept))))[0].scale
        rounded = EPS * abs(data.origin) > ORIGIN_ROUNDING * scale
        worse = np.maximum(fits.status, np.int32(Status.ILL_CONDITIONED))
        fits = fits._replace(status=np.where(rounded, worse, fits.status))
    return solution._replace(estimates=fits, cause=f"{cause} {solution.cause}".strip())


def determined(
    top: Float[np.ndarray, "M D"], prior: TablePrior, terms: Sequence[str]
) -> tuple[Dependence, str]:
    """Flat columns that depend on each other are left out, and become open directions."""
    columns = dependence.find(top)
    cause = dependence.sentences(top, columns, terms)
    if cause and not prior.flat.all():
        columns = _among(prior.flat, top)
    if not columns.kept.any():
        raise ValueError("Every column of the model is 0 in every row. Give it an intercept.")
    if cause:
        fate = "depend on the prior" if columns.kept.all() else "are NaN"
        cause += (
            f" So those weights {fate}. Predictions for rows like these hold. If a column only "
            "looks dependent because of a huge offset, as powers of dates do, centre it."
        )
    return columns, cause


def _alone(
    options: TableOptions,
    groups: Triangles,
    prior: TablePrior,
    kept: Bool[np.ndarray, " D"],
    weak: Bool[np.ndarray, " K"],
) -> TableSolution:
    """Each group, or the whole table, from its own rows."""
    R, rows, flat = groups.R, groups.count, prior.flat[kept]
    count, members = len(rows), len(rows) + bool(options.by)
    sigma = _guess(groups) if options.sigma_y is None else np.full(count, options.sigma_y)

    # A group's own rows may leave open some flat weights that the whole table determines.
    lacking = np.flatnonzero(dependence.doubtful(R)) if count > 1 else np.zeros(0, int)
    within = _among(flat, R[lacking])
    unseen = np.zeros((members, len(flat)), bool)
    unseen[lacking] = ~within.kept
    summaries = table_data.with_stand_ins(groups, unseen[:count]).padded(members).summaries()

    proper = ((prior.scale > 0) & ~prior.flat).any()
    mode = "shared" if options.prior == "learned" else "fixed"
    given = summaries, prior.restricted(kept), resized(sigma, len(summaries.status), fill=1)
    if options.integrate or not proper:
        post = marginal.each(*given, mode if proper else None, options.sigma_y is None)
    else:
        post = marginal.each_at_maximum(*given, mode, options.sigma_y is None)
    post = table_data.first(post, members)

    # With no row to spare, least squares still has its means, but nothing is known of the noise.
    rank = (flat & ~unseen).sum(1)
    saturated = (resized(rows, members, fill=-1) == rank) & (options.sigma_y is None and not proper)
    as_if_known: Any = {
        "status": np.where(saturated, np.int32(Status.OK), post.status),
        "_noise_dof": np.where(saturated, np.inf, post._noise_dof),
    }
    fits = estimates.of_posteriors(dataclasses.replace(post, **as_if_known))
    fits = fits._replace(
        noise=np.where(saturated, np.nan, fits.noise),
        dof=np.where(saturated, 0, fits.dof if options.integrate else np.inf),
        status=post.status,
        open=estimates.open_directions(members, lacking, within.null, np.ones(len(flat))),
    )
    assert isinstance(fits.weights, Separate)
    root = fits.weights.root
    root[lacking] = np.where(unseen[lacking, None], 0, root[lacking])

    # With 1 on the diagonal, an open weight adds nothing to the determinant of the rest.
    k = (weak & ~unseen[:count]).sum(1)
    root = np.where(unseen[:count, None], np.eye(len(weak))[weak], root[:count, weak])
    peak = evidence.peak(root, k, fits.dof[:count])
    parts = WeakEvidence(post.log_evidence[:count], peak, k, rows - rank[:count] + k)
    noise = fits.noise[:count] if options.by else fits.noise[0]

    cause = ""
    if open_groups := unseen.any(1).sum():
        cause = f"In {open_groups:,} groups the rows leave some weights open, so those are NaN. "
    if saturated.any():
        cause += (
            "A fit with no more rows than weights passes through them, and has infinite "
            'intervals. Add rows, drop terms, give sigma_y, or pass prior="learned".'
        )
    return TableSolution(
        fits, float(rows.sum()), np.asarray(noise), parts.value, True, cause, parts
    )


def _pooled(
    terms: Sequence[str],
    options: TableOptions,
    data: TableData,
    varying: Bool[np.ndarray, " D"],
    weak: Bool[np.ndarray, " D"],
) -> TableSolution:
    groups, rows = data.groups, float(data.groups.count.sum())
    count, learn_noise = np.count_nonzero(groups.count), options.sigma_y is None
    require_few_correlated(varying.sum(), options.cov == "diagonal")
    unknown = variances.left_open(
        groups.R, data.shared[:, :-1], rows, varying, options.cov == "diagonal", learn_noise
    )
    if options.integrate:
        unknown.require_means(terms)
    population = _learned(options, data, varying)
    learned, members = population.learned, len(groups.R) + 1
    if options.noise == "shared":
        status = resized(groups.status, members)
        fits = estimates.of_population(population, np.flatnonzero(varying), status)
    else:
        fits = estimates.of_posteriors(table_data.first(learned.posterior, members))

    solution = of_learned(learned, fits, rows, unknown.sentence(terms))
    assert solution.means is not None
    solution.means.between_std[unknown.between] = np.nan
    # Where the groups' own weights can fit every row, the maximum often lies at a noise of 0.
    spare = rows > count * varying.sum() or not learn_noise or options.noise != "shared"
    noise = solution.sigma_y if spare or options.maximised else fits.noise[-1]
    solution = solution._replace(sigma_y=np.asarray(np.nan if unknown.noise else noise))
    if options.maximised:
        return solution

    cov = np.asarray(learned.mean_cov)[np.ix_(weak, weak)]
    parts = evidence.of_mixture(solution.log_evidence, cov, rows - len(weak), learn_noise)
    return solution._replace(evidence=parts)


def _learned(options: TableOptions, data: TableData, varying: Bool[np.ndarray, " D"]) -> Population:
    """After the table's groups comes at least one without rows, which stands for any new one."""
    R, z, residual, count, log_weight, _, status = data.groups.padded(len(data.groups.R) + 1)
    # Tables of any length share their compiled code.
    shared = resized(data.shared, len(varying) + 1) if len(data.shared) else None
    parts: Any = R, z[..., None], residual[:, None], count, log_weight
    groups = Groups._make([*(Pair(a, None) for a in parts), status, shared, None, None])
    integral = options.integrate and not options.maximised
    columns = tuple(np.flatnonzero(varying).tolist())
    pooling = Pooling(options.cov == "diagonal", columns, options.reml, options.integrate, integral)
    sigma = None if options.sigma_y is None else np.float64(options.sigma_y)
    with jax.enable_x64(True):
        return marginal.pooled(groups, sigma, pooling, options.noise)


def joint(options: TableOptions, data: TableData) -> tuple[Bool[np.ndarray, " D"], Population]:
    """The columns that pooled groups determine, and the posterior of all their weights together."""
    kept = dependence.independent(data.triangle()[:, :-1])
    return kept, _learned(options, data.with_columns(kept), np.array(options.varying)[kept])


def _given(
    design: Design, options: TableOptions, keys: Frame, data: TableData, prior: TablePrior
) -> TableSolution:
    count = len(keys)
    with jax.enable_x64(True):
        learned = given_population.fit(
            data.groups.padded(count + 1), prior, options.sigma_y, options.noise, options.integrate
        )
    fits = estimates.of_posteriors(table_data.first(learned.posterior, count + 1))
    cause = given_population.cause(fits.status[:count], keys, data, prior, design.terms)
    return of_learned(learned, fits, float(data.groups.count.sum()), cause)


def of_learned(learned: Pooled, fits: Estimates, rows: float, cause: str) -> TableSolution:
    """The solution for pooled groups that have these estimates."""
    return TableSolution(
        estimates=fits,
        rows=rows,
        sigma_y=np.asarray(learned.sigma_y),
        log_evidence=np.ravel(np.asarray(learned.log_evidence)),
        converged=bool(learned.converged),
        cause=cause,
        evidence=None,
        means=estimates.means(learned, fits),
        population=table_priors.of_prior(learned.prior, len(learned.mean_cov)),
        noise_dof=None if learned.noise_dof is None else float(learned.noise_dof),
    )


def _among(flat: Bool[np.ndarray, " D"], R: Float[np.ndarray, "*batch M D"]) -> Dependence:
    """The flat columns that earlier flat columns explain."""
    shape, index = (*R.shape[:-2], len(flat)), np.flatnonzero(flat)
    kept, null = np.ones(shape, bool), np.zeros((*shape, len(flat)))
    if R.size and flat.any():
        kept[..., flat], null[..., index[:, None], index] = dependence.find(R[..., flat])
    return Dependence(kept, null)


def _guess(groups: Triangles) -> Float[np.ndarray, " G"]:
    """Each group's residual SD, or if its rows are fitted exactly, the size of its y."""
    size = np.hypot(groups.residual, np.linalg.norm(groups.z, axis=1))
    guess = np.where(groups.residual > RANK_TOLERANCE * size, groups.residual, size)
    return np.where(guess > 0, guess / np.sqrt(np.maximum(groups.count, 1)), 1)


def _widened(
    solution: TableSolution,
    columns: Dependence,
    top: Float[np.ndarray, "M D"],
    origin: Float[np.ndarray, " D"],
) -> TableSolution:
    """With the columns that were left out, and with the origin."""
    (kept, null), fits = columns, solution.estimates
    units = np.where(top.any(0), dependence.lengths(top), estimates.NO_UNIT)
    directions = spread(fits.open.directions, kept, 1, 2) + null
    unknown = OpenDirections(fits.open.pattern, directions, units.repeat(len(directions), 0))
    fits = fits._replace(weights=fits.weights.widened(kept, origin), open=unknown)
    if solution.means is None or solution.population is None:
        return solution._replace(estimates=fits)

    means = np.array([spread(a, kept, 0) for a in solution.means])
    means[0] += origin
    means[:, fits.marginals(np.array([-1]))[1][0] >= Status.IMPROPER] = np.nan
    mean, scale, root = solution.population
    root = None if root is None else spread(root, kept, 0, 1)
    population = TablePrior(spread(mean, kept, 0) + origin, spread(scale, kept, 0), root)
    return solution._replace(estimates=fits, means=Means(*means), population=population)
