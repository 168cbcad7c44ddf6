"""Any number of terms, crossed or nested, from their rows."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from ..._model.accuracy import POOLING
from ..ascent import Options
from ..integrated import HALF_CAUCHY
from . import quadrature, search
from .frame import Frame, frame, whitened
from .model import Model, Structure, fit, log_evidence

_SEARCH = Options(None, 200, 1e-8)


class Term(NamedTuple):
    columns: Float[np.ndarray, "N Q"]
    level: Int[np.ndarray, " N"]  # from 0. Nesting needs only a level for each combination
    diagonal: bool = False

    @property
    def levels(self) -> int:
        return int(self.level.max()) + 1


class Effects(NamedTuple):
    """The lists have an entry for each term. The first four fields are those of the maximum."""

    roots: list[Float[np.ndarray, "Q Q"]]  # of the covariance of a level's weights
    sigma_y: float
    log_evidence: float
    converged: bool
    mean: Float[np.ndarray, " D"]  # of β, whose Student-t has this scale matrix and these dof
    scale: Float[np.ndarray, "D D"]
    dof: float
    weights: list[Float[np.ndarray, "L Q"]]  # their means


def learn(
    X: Float[np.ndarray, "N D"],
    y: Float[np.ndarray, " N"],
    terms: Sequence[Term],
    reml: bool = True,
    integrate: bool = True,
) -> Effects:
    """It works on the host, in float64."""
    with jax.enable_x64(True):
        units = frame(jnp.column_stack([X, y]), jnp.float64(len(y)))[0]
        if not units.determined:
            raise ValueError("The fixed columns are dependent, or have no row to spare.")
        rows = np.asarray(units.columns(jnp.column_stack([X, y])))
        counts = [len(np.unique(term.level)) for term in terms]
        given = [whitened(t.columns, n, t.diagonal) for t, n in zip(terms, counts)]
        bases = list(map(np.linalg.inv, given))
        Zs = [_indicators(term, basis) for term, basis in zip(terms, bases)]
        # The term with the most levels leads. A tie goes by the data, and not by the order.
        size = lambda t: (terms[t].levels, np.linalg.norm(Zs[t].T @ rows[:, -1]))
        order = sorted(range(len(terms)), key=size, reverse=True)
        ordered = lambda each: [each[t] for t in order]
        structure, model = _model(ordered(terms), ordered(Zs), ordered(counts), rows, reml)
        model = model._replace(columns=jax.scipy.linalg.block_diag(*ordered(given)))
        top, noise, evidence, post = jax.device_get(_learn(structure, model, integrate))
        evidence = evidence + float(units.log_jacobian(model.n, reml))
        root, units = np.asarray(top.root(structure)), Frame(*jax.device_get(units))

    d, sigma = X.shape[1], units.unit * np.sqrt(noise)
    effects = np.cumsum([len(basis) for basis in ordered(bases)])[:-1]
    blocks = [np.split(part, effects, 1)[t] for t, part in enumerate(np.split(root, effects))]
    columns = np.cumsum([Z.shape[1] for Z in ordered(Zs)])
    means = np.split(np.append(post.level_means, post.mean), columns)
    place, fixed = np.argsort(order), units.outside @ post.factor.rest.T[-d:]
    return Effects(
        [sigma * basis @ blocks[t] for t, basis in zip(place, bases)],
        float(sigma),
        float(evidence),
        bool(top.converged),
        np.asarray(units.weights(means[-1])),
        fixed @ fixed.T,
        float(post.dof),
        [units.unit * means[t].reshape(-1, len(b)) @ b.T for t, b in zip(place, bases)],
    )


def _indicators(term: Term, basis: Float[np.ndarray, "Q Q"]) -> sparse.csr_array:
    """Z, with a column for each level and effect."""
    n, q = term.columns.shape
    places = term.level[:, None] * q + np.arange(q)
    parts = (term.columns @ basis).ravel(), places.ravel(), q * np.arange(n + 1)
    return sparse.csr_array(parts, shape=(n, term.levels * q))


def _model(
    terms: Sequence[Term],
    Zs: Sequence[sparse.csr_array],
    counts: Sequence[int],
    rows: Float[np.ndarray, "N D+1"],
    reml: bool,
) -> tuple[Structure, Model]:
    n, d, widths = len(rows), rows.shape[1] - 1, [term.columns.shape[1] for term in terms]
    cells = [c for t, q in zip(terms, widths) for c in ([1] * q if t.diagonal else [q])]
    shapes = [(term.levels, q) for term, q in zip(terms, widths)]
    structure = Structure(tuple(cells), widths[0], tuple(shapes[1:]), reml)

    rest = sparse.hstack([*Zs[1:], sparse.csr_array(rows)], format="csr")
    gram, ZZ = (rest.T @ rest).toarray(), (Zs[0].T @ Zs[0]).tocoo()
    gram[-1, -1] += POOLING.min_noise * n
    blocks = np.zeros((Zs[0].shape[1], widths[0]))
    blocks[ZZ.row, ZZ.col % widths[0]] = ZZ.data
    firsts = np.cumsum(widths)
    effect = [
        first + np.tile(np.arange(q), levels) for first, (levels, q) in zip(firsts, shapes[1:])
    ]
    each = np.repeat(counts, widths).astype(float)
    fields = {
        "ZZ": blocks.reshape(*shapes[0], -1),
        "ZX": (Zs[0].T @ rest).toarray().reshape(*shapes[0], -1),
        "gram": gram,
        "effect": np.concatenate([*effect, np.zeros(d, int)]),
        "flat": np.arange(len(gram) - 1) >= len(gram) - 1 - d,
        "n": np.float64(n),
        "spare": np.float64(n - each.sum() - d),
        "counts": each,
        "columns": np.eye(len(each)),
        "signal": np.diag(each / n),
        "tail": np.full(len(each), HALF_CAUCHY),
    }
    return structure, Model(**jax.device_put(fields))


@partial(jax.jit, static_argnames=("structure", "integrate"))
def _learn(
    structure: Structure, model: Model, integrate: bool
) -> tuple[search.Maximum, Array, Array, quadrature.Moments]:
    top = search.maximum(structure, model, _SEARCH)
    root = top.root(structure)
    best = fit(structure, model, root)
    post = quadrature.given(best)
    if integrate:
        nodes = quadrature.nodes(structure, model, quadrature.proposal(structure, model, root))
        post = quadrature.moments(structure, model, nodes, lambda one: one.noise)[0]
    return top, best.noise, log_evidence(structure, model, best), post
