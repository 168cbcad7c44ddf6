"""The principal axes of a root, chosen so that no order of the terms or their columns matters."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .model import Model, Root, Structure, by_effect


class Axes(NamedTuple):
    directions: Root  # orthogonal. Within a cell, the longest comes first
    variances: Float[Array, " K"]  # with their ties broken


def _tiebreakers(structure: Structure, model: Model) -> tuple[Root, Root]:
    """The levels' mean square and cube of Z'(I + y y')Z, which turn as the effects do."""
    q, (i, j), Xy = structure.leading, structure.links, model.gram[:-1, -1]
    leading = model.ZZ + model.ZX[..., -1:] * model.ZX[..., -1:].mT
    rest = model.gram[i, j] + Xy[i] * Xy[j]
    powers = [rest**2, rest**3]
    if structure.correlated_rest:
        matrix = jnp.zeros((len(Xy), len(Xy))).at[i, j].set(rest)
        powers = [jnp.linalg.matrix_power(matrix, p)[i, j] for p in (2, 3)]

    def mean(leading: Float[Array, "G Q Q"], rest: Float[Array, " L"]) -> Root:
        total = by_effect(structure, model, rest).at[:q, :q].set(leading.sum(0)) / model.counts
        return jnp.nan_to_num(total / total.trace())

    return mean(leading @ leading, powers[0]), mean(leading @ leading @ leading, powers[1])


def principal(structure: Structure, model: Model, root: Root) -> Axes:
    """Variances of 0 tie, and any axis has two signs. The data decide both."""
    k, cov = structure.size, jnp.nan_to_num(root @ root.T)
    square, cube = _tiebreakers(structure, model)
    # A few balanced levels leave some directions alike. Then the columns as they were given decide,
    # each by how much it matters.
    columns = model.columns / jnp.linalg.norm(model.columns, axis=0)
    given = jnp.nan_to_num(columns * (columns * (square @ columns)).sum(0) @ columns.T)
    square, cube = square + 1e-4 * given, cube + 1e-4 * given
    cov += (1e-2 / model.counts.max() + 1e-12 * cov.trace()) * square
    directions, variances = jnp.eye(k), cov.diagonal()
    for end, width in zip(np.cumsum(structure.cells), structure.cells):
        if width > 1:
            cell = slice(end - width, end)
            sizes, turn = (a[..., ::-1] for a in jnp.linalg.eigh(cov[cell, cell]))
            signs = jnp.copysign(1, turn[:, 0] @ cube[cell, cell] @ turn)
            directions = directions.at[cell, cell].set(turn * signs)
            variances = variances.at[cell].set(sizes)
    return Axes(directions, variances)
