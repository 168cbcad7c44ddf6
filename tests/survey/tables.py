"""Tables: formulas with factors, gaps, weights, offsets and groups, against designs built by hand.

Each coefficient and prediction must be right, or NaN after a warning, or have a status.
"""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

import jaxblr as blr

from .. import oracle
from . import integrals, quadrature
from .family import Family

ASKED = [0, 1, 2, 7, 20, 39]  # the rows to predict, some of which were not fitted


def as_table(rng, X, y, weights, sigma, levels):
    """The table, and the fixed columns by their names. A factor's levels are rare or common."""
    f, effects = integrals.in_groups(rng, X, y, weights, sigma, levels)
    names = [f"x{j}" for j in range(1, X.shape[1])]
    offset = sigma * 10 ** rng.uniform(-1, 6) * rng.normal(size=len(y))
    table = pd.DataFrame(dict(zip(names, X.T[1:])))
    table = table.assign(f=np.array(list("abc"))[f], o=offset, w=weights, y=y + effects + offset)
    for name in ("y", "x1", "f"):
        gaps = (rng.uniform(size=len(y)) < 0.1 * rng.integers(2)) & ~table.index.isin(ASKED[:-1])
        table[name] = table[name].mask(gaps & (table.index != ASKED[-1]))
    return table, names


def design(table, names, product):
    columns = {"intercept": np.ones(len(table))} | {x: table[x].to_numpy() for x in names}
    for level in sorted(set(table.f.dropna()))[1:]:
        columns[f"f[T.{level}]"] = 1.0 * (table.f == level).to_numpy()
        if product:
            columns[f"x1:f[T.{level}]"] = columns["x1"] * columns[f"f[T.{level}]"]
    return pd.DataFrame(columns)


def live_weights(table):
    return np.where(table.notna().all(axis=1), table.w, 0)


def compute(table, formula, sigma, by, *_):
    options = {"weights": "w", "missing": "drop", "sigma_y": sigma}
    options |= {"by": by, "pool": False} if by else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = blr.fit_table(table, formula, **options)
        except ValueError as error:
            if isinstance(error, np.linalg.LinAlgError):
                raise
            return None, {"flagged": True, "reason": str(error)}
        terms, asked = model.coefficients(), table.loc[ASKED].assign(w=1.0)
        asked = asked[asked.f.isin(table.f[live_weights(table) > 0])]
        rows = model.predict(asked, latent=True).set_axis(asked.index)
    reasons = [str(w.message) for w in caught if "missing" not in str(w.message)]
    terms = terms[terms.status != 1]
    column = lambda name: np.append(terms[name], rows[name])
    return model, {
        "flagged": terms["mean"].isna().all()
        or not np.all(model.converged)
        or np.all(model.status == 1),
        "reason": " ".join(reasons),
        "terms": terms,
        "rows": rows,
        "mean": column("mean"),
        "scale": (column("upper") - column("lower")) / 2,
    }


def estimable(rows, queries):
    """Drop the flat columns that depend on earlier ones, and say which queries do without them."""
    f = rows.flat
    R, free = rows.R[:f, :f], rows.R.diagonal()[:f] > 0
    combinations = np.linalg.solve(R[free][:, free], R[free][:, ~free])
    gap = queries[:, :f][:, ~free] - queries[:, :f][:, free] @ combinations
    units = np.linalg.norm(R, axis=0)
    sizes = (abs(queries[:, :f][:, free]) / units[free]).sum(1)[:, None]
    sizes = sizes * (1e-6 * units[~free] + 1e-11 * units[free] @ abs(combinations))
    kept = np.append(free, np.ones(len(rows.R) - f, bool))
    rows = SimpleNamespace(R=rows.R[kept][:, kept], flat=free.sum(), n=rows.n + (~free).sum())
    return rows, queries[:, kept[:-1]], (abs(gap) <= sizes).all(1)


def problem_of(table, X, Z, found, tolerance):
    """The reduced rows, the queries, their offsets, and which of them the rows determine."""
    A = np.column_stack([X, *Z])
    rows = quadrature.reduced(
        A,
        oracle.exact(table.y.fillna(0)) - oracle.exact(table.o),
        live_weights(table),
        np.zeros(A.shape[1]),
        X.shape[1],
        tolerance,
    )
    terms = np.eye(A.shape[1])[[X.columns.get_loc(term) for term in found.terms.term]]
    queries = np.vstack([terms, A[table.index.get_indexer(found.rows.index)]])
    return *estimable(rows, queries), np.append(np.zeros(len(terms)), table.o[found.rows.index])


def either(judge, found, table, X, Z, *rest):
    """Whether the answers are right for some reading of which columns are dependent."""
    problems = (problem_of(table, X, Z, found, tolerance) for tolerance in quadrature.DEPENDENT)
    return any(judge(found, *problem, *rest) for problem in problems)


def least_squares(found, rows, queries, known, offsets, sigma):
    given = ~np.isnan(found.mean)
    if (given & ~known).any() or not (given.all() or found.reason):
        return False
    if not given.any():
        return True
    if not (sigma or rows.n):  # the means hold, and the intervals are infinite
        means = quadrature.at_nodes(rows, np.ones((1, 0)), 1.0, queries)[0][0] + offsets
        return (
            np.allclose(found.mean[given], means[given], 1e-3, 0)
            and np.isinf(found.scale[given]).all()
        )
    means, scales, _ = quadrature.at_nodes(rows, np.ones((1, 0)), sigma, queries)
    means, scales = means[0] + offsets, scales[0]
    half = scales * stdtrit(1e9 if sigma else rows.n, 0.975)
    slack = 4 * np.spacing(abs(means))
    close = abs(found.mean - means) <= np.maximum(0.05 * scales, slack)
    return (close & (abs(found.scale - half) <= 0.01 * half + slack))[given].all()


def for_plain(rng, X, y, weights, mean, scale, sigma, dof):
    table, names = as_table(rng, X, y, weights, sigma, 3)
    product = rng.uniform() < 0.3
    formula = f"y ~ {' + '.join(names)} + f{' + x1:f' * product} + offset(o)"
    return table, formula, float(sigma) if dof is None else None, None, names, product


def fixed(table, names, product):
    """Levels come from the rows that are fitted."""
    return design(
        table.assign(f=table.f.where(table.f.isin(table.f[live_weights(table) > 0]))),
        names,
        product,
    )


def judge_plain(found, table, formula, sigma, by, names, product):
    return either(least_squares, found, table, fixed(table, names, product), (), sigma)


def for_alone(rng, X, y, weights, mean, scale, sigma, dof):
    table, names = as_table(rng, X, y, weights, sigma, 3)
    return (
        table,
        f"y ~ {' + '.join(names)} + offset(o)",
        float(sigma) if dof is None else None,
        "f",
        names,
    )


def judge_alone(found, table, formula, sigma, by, names):
    X, groups = (
        design(table.assign(f="a"), names, False),
        np.append(found.terms.f, table.f[found.rows.index]),
    )

    def judge_group(key):
        terms, rows = (
            found.terms[found.terms.f == key],
            found.rows[table.f[found.rows.index] == key],
        )
        own = {"mean": found.mean[groups == key], "scale": found.scale[groups == key]}
        one = SimpleNamespace(**vars(found) | own | {"terms": terms, "rows": rows})
        return either(least_squares, one, table.assign(w=table.w * (table.f == key)), X, (), sigma)

    return all(map(judge_group, set(found.terms.f)))


def integrated(found, rows, queries, known, offsets, sigma, Z, weights):
    given = ~np.isnan(found.mean)
    if (given & ~known).any() or not (given.all() or found.reason) or rows.n < (sigma is None):
        return False
    levels = np.array([np.count_nonzero(weights @ z) for z in Z])
    terms = np.repeat(range(len(Z)), [z.shape[1] for z in Z])
    # If the weights can fit every row, the noise's share beside the finest groupings counts too.
    spare = sigma or rows.n > integrals.rank(rows.R[rows.flat :, rows.flat : -1])
    finest = ((levels <= levels[:, None]) @ levels >= rows.n) & (not spare)
    signal = finest * levels / np.count_nonzero(weights)
    density = lambda r: quadrature.flat_tail(r).prod(1) / np.sqrt(1 + r**2 @ signal)
    units = np.sqrt(levels / weights.sum())[terms]
    truth = quadrature.mixture(rows, units, terms, density, sigma, queries[given], offsets[given])
    scale = found.scale[given] / stdtrit(min(truth.dof, 1e9), 0.975)
    return quadrature.agrees(
        SimpleNamespace(mean=found.mean[given], scale=scale, dof=truth.dof), truth
    )


def with_bars(bars, groupings):
    def prepare(rng, X, y, weights, mean, scale, sigma, dof):
        table, names = as_table(rng, X, y, weights, sigma, 2)
        for name, count in ("a", 5), ("b", 3):
            table[name], effects = integrals.in_groups(rng, X, y, weights, sigma, count)
            table["y"] += effects * any(name in keys for keys in groupings)
        formula = f"y ~ {' + '.join(names)} + f + offset(o) + {bars}"
        return table, formula, float(sigma) if dof is None else None, None, names

    def judge(found, table, formula, sigma, by, names):
        weights, codes = live_weights(table), [table.groupby(keys).ngroup() for keys in groupings]
        Z = [np.eye(code.max() + 1)[code] for code in codes]
        return either(integrated, found, table, fixed(table, names, False), Z, sigma, Z, weights)

    return Family(compute, judge, prepare, {2: 1}, batch=0)


PLAIN = Family(compute, judge_plain, for_plain, {2: 0.5, 4: 0.5}, batch=0)
ALONE = Family(compute, judge_alone, for_alone, {3: 1}, batch=0)
BARS = with_bars("(1 | a)", [["a"]])
CROSSED = with_bars("(1 | a) + (1 | b)", [["a"], ["b"]])
NESTED = with_bars("(1 | b/a)", [["b"], ["b", "a"]])
