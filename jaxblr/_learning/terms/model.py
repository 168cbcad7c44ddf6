"""y = X β + Σ Z_t Λ_t u_t + e, for flat β, standard normal u, and Λ in units of the noise SD.

A term has some columns, its *effects*, and a weight for each of those at each of its levels. The
roots Λ of all the terms make up one block-diagonal `root`, with a row for each effect. The
*leading* term is eliminated level by level. The other terms and β are the *rest*, which is dense.

`cpp/learning/terms/` holds the same in C++, for models with a leading term or others, but not both.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._linalg import factors
from ..._linalg.factors import Blocked, Dense
from ..._model import student
from ..ascent import Point

Root = Float[Array, "K K"]


class Structure(NamedTuple):
    """What sets the shapes. A full root is one cell, and a diagonal one a cell for each effect."""

    cells: tuple[int, ...]  # the widths of the root's diagonal blocks
    leading: int  # the number of effects of the leading term, which come first
    # The first columns of the rest hold, for each of these, so many levels of so many effects.
    rest: tuple[tuple[int, int], ...] = ()
    reml: bool = True  # whether β is integrated out. If not, its columns must come last

    @property
    def size(self) -> int:
        return sum(self.cells)

    @property
    def pattern(self) -> Bool[np.ndarray, "K K"]:
        cell = np.repeat(np.arange(len(self.cells)), self.cells)
        return cell == cell[:, None]

    @property
    def entries(self) -> tuple[Int[np.ndarray, " P"], Int[np.ndarray, " P"]]:
        """The row and the column of each entry of a point, on or above the root's diagonal."""
        rows, columns = np.nonzero(np.triu(self.pattern))
        return rows, columns

    @property
    def links(self) -> tuple[Int[np.ndarray, " L"], Int[np.ndarray, " L"]]:
        """The pairs of the rest's columns that have one term and one level."""
        widths = [effects for levels, effects in self.rest for _ in range(levels)]
        level = np.repeat(np.arange(len(widths)), widths)
        rows, columns = np.nonzero(level == level[:, None])
        return rows, columns

    @property
    def correlated_rest(self) -> bool:
        return bool(np.triu(self.pattern, 1)[self.leading :].any())

    def identity(self) -> Point:
        rows, columns = self.entries
        return jnp.asarray(rows == columns, float)

    def root(self, x: Point) -> Root:
        """It is symmetric, because a triangular root has false maxima where it is singular."""
        rows, columns = self.entries
        upper = jnp.zeros((self.size, self.size)).at[rows, columns].set(x)
        return upper + jnp.triu(upper, 1).T


class Model(NamedTuple):
    """The data, in units in which Gram matrices have digits enough.

    That is so if β's columns are orthogonal, what they leave of y has a mean square of 1, and a
    cell's Z'Z is I at the average level. Below, X is the rest and Z the leading term.
    """

    ZZ: Float[Array, "G Q Q"]
    ZX: Float[Array, "G Q M+1"]  # Z'[X y]
    gram: Float[Array, "M+1 M+1"]  # of [X y]
    effect: Int[Array, " M"]  # of each column of X that is not flat
    flat: Bool[Array, " M"]
    n: Float[Array, ""]  # the number of rows
    spare: Float[Array, ""]  # about how many of them no weights can fit
    counts: Float[Array, " K"]  # of each effect's levels that have rows, and at least 1
    columns: Float[Array, "K K"]  # each effect as it was given, in terms of a cell's effects here
    # The hyperprior: see `quadrature`.
    signal: Float[Array, "K K"]
    tail: Float[Array, " K"]
    noise: Float[Array, ""] | None = None  # its variance, if that is held
    noise_dof: Float[Array, ""] | None = None  # of a held noise's prior
    # Without a leading term: rows with this `gram`. They keep the digits of a small residual.
    rows: Float[Array, "R M+1"] | None = None


class Fit(NamedTuple):
    """The posterior given a root. Its covariance is `noise` times that of `factor`."""

    factor: Blocked
    level_means: Float[Array, "*batch G Q"]
    mean: Float[Array, "*batch M"]
    whitened_mean: Float[Array, "*batch M"]  # `factor.rest` colours it to `mean`
    coupling: Float[Array, "*batch G Q M+1"]  # the levels' rows of the whole Cholesky factor
    reduced: Float[Array, "*batch M+1 M+1"]  # what those rows leave of `gram`
    rss: Float[Array, "*batch"]
    noise: Float[Array, "*batch"]


def rest_root(structure: Structure, model: Model, root: Root) -> Dense:
    """The root of all the rest's weights, with 1 for a flat one."""
    xp = factors.namespace(root)
    if not structure.correlated_rest:
        each = xp.linalg.diagonal(root)[..., model.effect]
        return Dense(xp.where(model.flat, 1, each)[..., None])
    i, j = structure.links
    return Dense(jnp.diag(1.0 * model.flat).at[i, j].set(root[model.effect[i], model.effect[j]]))


def by_effect(structure: Structure, model: Model, linked: Float[Array, " L"]) -> Root:
    """Add up a value for each of the `links` over the levels."""
    i, j = structure.links
    linked = jnp.where(model.flat[i], 0, linked)
    return jnp.zeros_like(model.signal).at[model.effect[i], model.effect[j]].add(linked)


def rescaled(structure: Structure, model: Model, spread: Root) -> Model:
    """The model in which a root Λ stands for `spread @ Λ`. Its hyperprior is not changed."""
    q, columns = structure.leading, rest_root(structure, model, spread)
    change = lambda A: jnp.vstack([columns.whiten(A[:-1]), A[-1:]]).T
    ZX = spread[:q, :q].T @ model.ZX
    return model._replace(
        ZZ=spread[:q, :q].T @ model.ZZ @ spread[:q, :q],
        ZX=change(ZX.reshape(-1, len(model.gram)).T).reshape(ZX.shape),
        gram=change(change(model.gram)),
        rows=None if model.rows is None else change(model.rows.T),
    )


def residual_dof(structure: Structure, model: Model) -> Float[Array, ""]:
    return model.n - model.flat.sum() if structure.reml else model.n


def fit(structure: Structure, model: Model, root: Float[Array, "*batch K K"]) -> Fit:
    """It takes NumPy's arrays too."""
    xp, q, m = factors.namespace(root), structure.leading, len(model.flat)
    leading = root[..., None, :q, :q]
    R = factors.cholesky(xp.eye(q) + leading.mT @ model.ZZ @ leading)
    levels = Dense(xp.broadcast_to(leading, R.shape), R)
    coupling = levels.whiten(model.ZX)
    stacked = coupling.reshape(*root.shape[:-2], -1, m + 1)
    reduced = model.gram - stacked.mT @ stacked

    prior = rest_root(structure, model, root)
    precision = prior.whiten(prior.whiten(reduced[..., :m, :m]).mT) + xp.diag(~model.flat)
    rest = prior._replace(R=factors.cholesky(precision))
    z = rest.whiten(reduced[..., :m, m:])
    mean, rss = rest.colour(z), reduced[..., m, m] - (z * z).sum((-2, -1))
    if model.rows is not None:
        u = jnp.where(model.flat[:, None], 0, factors.solve(rest.R, z))
        squares = ((model.rows[:, m:] - model.rows[:, :m] @ mean) ** 2).sum() + (u * u).sum()
        rss = lax.stop_gradient(squares) + (rss - lax.stop_gradient(rss))

    n = residual_dof(structure, model)
    if model.noise is None:
        noise = rss / n
    elif model.noise_dof is None:
        noise = xp.broadcast_to(model.noise, rss.shape)
    else:
        noise = model.noise * student.noise_ratio(rss / model.noise, n, model.noise_dof)
    regressions = levels.colour(coupling)
    level_means = regressions[..., m] - (regressions[..., :m] @ mean[..., None, :, :])[..., 0]
    through = -rest.whiten(regressions[..., :m].reshape(*root.shape[:-2], -1, m).mT).mT
    factor = Blocked(levels, through.reshape(*level_means.shape, m), rest)
    return Fit(factor, level_means, mean[..., 0], z[..., 0], coupling, reduced, rss, noise)


def log_evidence(structure: Structure, model: Model, fitted: Fit) -> Float[Array, ""]:
    """A noise that is not held is at its best. Integrating it would add only a constant."""
    n, noise = residual_dof(structure, model), fitted.noise if model.noise is None else model.noise
    log_det = fitted.factor.log_det()
    if not structure.reml:
        assert fitted.factor.rest.R is not None
        log_det -= 2 * jnp.log(fitted.factor.rest.R.diagonal()).sum(where=model.flat)
    density = student.log_density(fitted.rss / noise, n, model.noise_dof)
    return density - (n * jnp.log(noise) + log_det) / 2


def evidence(structure: Structure, model: Model, root: Root) -> Float[Array, ""]:
    return log_evidence(structure, model, fit(structure, model, root))
