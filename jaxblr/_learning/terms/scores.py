"""The gradient and the Hessian of the evidence in the root.

Let P be the precision of y once the weights are integrated out, S = Z'P Z for the terms' columns Z,
and t = Z'P y over the noise SD. Changing the weights' covariance by Δ and by Γ changes twice the
evidence by t'Δ t - tr Δ S, and to second order by tr Δ S Γ S - 2 t'Δ S Γ t.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._linalg import factors
from ..._model import student
from ..ascent import Matrix, Point, Slope
from .model import (
    Fit,
    Model,
    Root,
    Structure,
    by_effect,
    fit,
    log_evidence,
    residual_dof,
    rest_root,
)

# The rest's scores are divided by its root, which must have an inverse. A full one loses digits.
LEAST_ROOT, _LEAST_FULL_ROOT = 1e-30, 1e-8


class _Scores(NamedTuple):
    """For the leading term S = diag(within) - E E', and S's other rows are F [E; E_rest]'.

    A column of E belongs to a column of the rest. Without REML, the traces leave out those of β.
    """

    fitted: Fit
    t: Float[Array, "G Q"]
    t_rest: Float[Array, " M"]
    within: Float[Array, "G Q Q"]
    E: Float[Array, "G Q M"]
    E_rest: Float[Array, "M M"]
    F: Float[Array, "M M"]
    integrated: Bool[Array, " M"]

    def traced(self, E: Float[Array, "... M"]) -> Float[Array, "... M"]:
        return jnp.where(self.integrated, E, 0)


def _scores(structure: Structure, model: Model, root: Root) -> _Scores:
    q, m = structure.leading, len(model.flat)
    if structure.correlated_rest:
        sizes, axes = jnp.linalg.eigh(root[q:, q:])
        sizes = jnp.copysign(jnp.maximum(abs(sizes), _LEAST_FULL_ROOT), sizes)
        root = root.at[q:, q:].set(axes * sizes @ axes.T)
        inverse = root.at[q:, q:].set(axes / sizes @ axes.T)
    else:
        root += LEAST_ROOT * jnp.diag(root.diagonal() == 0)
        inverse = jnp.diag(1 / root.diagonal())
    fitted = fit(structure, model, root)
    (levels, _, rest), sigma = fitted.factor, jnp.sqrt(fitted.noise)

    through = levels.whiten(model.ZZ)
    ZX = model.ZX - through.mT @ fitted.coupling
    E = rest.whiten(ZX[..., :m].reshape(-1, m).T).T.reshape(*ZX.shape[:2], m)
    # This form of the rest's rows has no difference, which a large variance would make cancel.
    F = rest_root(structure, model, inverse).whiten(factors.solve(rest.R, jnp.eye(m)))
    t, t_rest = (ZX[..., m] - E @ fitted.whitened_mean) / sigma, F @ fitted.whitened_mean / sigma
    within, E_rest = model.ZZ - through.mT @ through, rest.whiten(fitted.reduced[:m, :m]).T
    return _Scores(fitted, t, t_rest, within, E, E_rest, F, ~model.flat | structure.reml)


def _first_order(structure: Structure, model: Model, s: _Scores) -> tuple[Root, Root]:
    """The sums over each term's levels of t t', and of S."""
    q, (i, j) = structure.leading, structure.links
    fits = by_effect(structure, model, s.t_rest[i] * s.t_rest[j]).at[:q, :q].set(s.t.T @ s.t)
    traces = by_effect(structure, model, (s.traced(s.F)[i] * s.E_rest[j]).sum(1))
    return fits, traces.at[:q, :q].set((s.within - s.traced(s.E) @ s.E.mT).sum(0))


def em_step(structure: Structure, model: Model) -> Root:
    """The root after one step of EM from the identity. EM finds the order of magnitude quickly."""
    eye = jnp.eye(structure.size)
    fits, traces = _first_order(structure, model, _scores(structure, model, eye))
    change = jnp.where(structure.pattern, fits - traces, 0) / model.counts
    return factors.cholesky(1.01 * eye + change).T  # a little more than 1 keeps it definite


def _leading_pairs(s: _Scores, changes: Float[Array, "P Q Q"]) -> Matrix:
    over_levels, E = partial(jnp.tensordot, axes=(0, 0)), s.traced(s.E)
    B = s.t[..., None] * s.t[:, None] + E @ E.mT
    inside = jnp.einsum(
        "pij,jkli,qkl->pq", changes, over_levels(s.within, s.within - 2 * B), changes
    )
    # The rest's mean and its precision move with the covariance too.
    shift = jnp.einsum("pij,iaj->pa", changes, over_levels(s.E, s.t))
    sharpen = jnp.einsum("pij,iajb->pab", changes, over_levels(E, E))
    return inside + 2 * shift @ shift.T + jnp.einsum("pab,qab->pq", sharpen, sharpen)


def _rest_pairs(structure: Structure, model: Model, s: _Scores, changes: Array) -> Matrix:
    """Those among the rest's terms, and between them and the leading one."""
    q, (i, j) = structure.leading, structure.links
    linked = jnp.where(model.flat[i], 0, changes[:, model.effect[i], model.effect[j]])
    moved = jnp.zeros((len(changes), len(s.F))).at[:, i].add(linked * s.t_rest[j])  # Δ t
    S, pull = s.traced(s.F) @ s.E_rest.T, moved @ s.F
    among = linked @ (S[j][:, i] * S[i][:, j]) @ linked.T - 2 * pull @ (moved @ s.E_rest).T

    S = s.E @ s.traced(s.F).T
    traces = jnp.einsum("gal,gbl->abl", S[..., i], S[..., j]) @ linked.T
    fits = jnp.tensordot(s.t, s.E, (0, 0)) @ pull.T
    between = jnp.tensordot(changes[:, :q, :q], traces - 2 * fits)
    return (among + among.T) / 2 + between + between.T


def slope(structure: Structure, model: Model, x: Point) -> Slope:
    """The first two of `derivatives`, at a small part of their cost."""
    root, (i, j) = structure.root(x), structure.entries
    s = _scores(structure, model, root)
    fits, traces = _first_order(structure, model, s)
    pull = root @ (fits - traces)
    gradient = jnp.where(i == j, 0.5, 1) * (pull + pull.T)[i, j]
    return Slope(log_evidence(structure, model, s.fitted), gradient)


def derivatives(structure: Structure, model: Model, x: Point) -> tuple[Array, Point, Matrix]:
    """The evidence at the root that x holds, its gradient and its Hessian."""
    root, q = structure.root(x), structure.leading
    s = _scores(structure, model, root)
    fits, traces = _first_order(structure, model, s)
    moves = jax.vmap(structure.root)(jnp.eye(len(x)))
    changes = moves @ root + root @ moves  # of the covariance, for each entry of x

    twice = 2 * jnp.einsum("pia,ij,qja->pq", moves, fits - traces, moves)
    if q:
        twice += _leading_pairs(s, changes[:, :q, :q])
    if structure.rest:
        twice += _rest_pairs(structure, model, s, changes)
    if model.noise is None or model.noise_dof is not None:  # the noise moves too
        prior_dof = 0 if model.noise_dof is None else student.finite(model.noise_dof)
        explained = jnp.tensordot(changes, fits)
        twice += jnp.outer(explained, explained) / (prior_dof + residual_dof(structure, model))
    gradient = jnp.tensordot(changes, fits - traces) / 2
    return log_evidence(structure, model, s.fitted), gradient, twice / 2
