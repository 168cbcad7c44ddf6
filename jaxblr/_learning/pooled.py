"""The operation behind `learn_pooled`: the best population, and each group's posterior in it.

`cpp/learning/pooling.cc` is the same operation in C++.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import joined, leading, pair_type
from .._base.status import Status, nan_unless, worst
from .._linalg import factors, householder, triangular
from .._linalg.factors import Blocked, Dense
from .._model import student
from .._model.accuracy import POOLING
from .._model.posterior import Origin, Posterior, safe_sqrt
from .._model.prior import Prior
from .._model.problem import Basis
from . import groups as grouped
from . import integrated
from .ascent import Options
from .groups import Groups, Pooling, Units
from .learned import Pooled
from .population import Joint, Population
from .spectrum import NOISE_FLOOR
from .terms import lattice, quadrature, search
from .terms.model import Fit, Model, fit, log_evidence
from .terms.quadrature import Moments, Nodes, Proposal
from .terms.search import Maximum

# With more weights or hyperparameters than this, the time goes into large matrix products and
# eigenvalues, which XLA and LAPACK do faster than the kernel.
_MAX_NATIVE_SIZE = 300
_LEAST_EXCESS = 1e-8  # of a variance over the Gaussian's. Less is rounding error
# A kernel takes the same fields whatever is wanted, so what is not has None for each of its arrays.
_NO_PROPOSAL = Proposal._make([None, lattice.Logistic._make([None] * 3)])
_NO_POSTERIOR = jax.tree.map(
    lambda _: None, joined(integrated.stored_type(1, (1,), True, np.float64))
)
_NO_FACTOR = Blocked._make([Dense._make([None] * 2), None, Dense._make([None] * 2)])
_NO_JOINT = Joint._make([None] * len(Joint._fields))


class Request(NamedTuple):
    pooling: Pooling
    options: Options
    outputs: tuple[int, ...] | None  # the shape of a row of y, or None if no `Posterior` is wanted
    joint: bool  # whether the fields of a `Population` after `learned` are wanted


class _Saved(NamedTuple):
    """From these, the result and its derivatives follow without a search."""

    top: Maximum
    proposal: Proposal


@partial(jax.jit, static_argnames="request")
def run(groups: Groups, sigma: Array | None, request: Request) -> Population:
    dtype = leading(groups.count).dtype
    return _backend.run(_OPERATION, groups, sigma, request=request, dtype=dtype)


def _learn(
    groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> tuple[Population, _Saved]:
    groups, sigma = grouped.valid(groups), _backend.cast(sigma, jnp.float64)
    structure, (model, units) = (
        request.pooling.structure,
        grouped.model(groups, sigma, request.pooling),
    )
    saved = _Saved(search.maximum(structure, model, request.options), _NO_PROPOSAL)
    if request.pooling.integrate:
        saved = saved._replace(
            proposal=quadrature.proposal(structure, model, saved.top.root(structure))
        )
    return _result(saved, groups, sigma, model, units, request), saved


def _resume(
    saved: _Saved, groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> tuple[Population, _Saved]:
    groups, sigma = grouped.valid(groups), _backend.cast(sigma, jnp.float64)
    saved, (model, units) = lax.stop_gradient(saved), grouped.model(groups, sigma, request.pooling)
    saved = saved._replace(top=search.followed(request.pooling.structure, model, saved.top))
    return _result(saved, groups, sigma, model, units, request), saved


def _result(
    saved: _Saved, groups: Groups, sigma: Array | None, model: Model, units: Units, request: Request
) -> Population:
    pooling, structure, frame = request.pooling, request.pooling.structure, units.frame
    root = saved.top.root(structure)
    best = fit(structure, model, root)
    accurate = POOLING.accurate(best.noise, model.n, frame.condition)
    valid = sigma is None or (sigma > 0) & jnp.isfinite(sigma)
    status = worst(Status.OK, valid=valid, proper=frame.determined, accurate=accurate)
    good = status < Status.IMPROPER
    frame = frame._replace(unit=frame.unit * nan_unless(good))
    outside, noise = frame.unit * frame.inverse, frame.unit * jnp.sqrt(best.noise)

    post, mean_dof = quadrature.given(best), None
    nodes = Nodes(root[None], jnp.ones(1), root, log_evidence(structure, model, best))
    evidence, reml = nodes.log_integral, pooling.reml
    if pooling.integrate:
        nodes = quadrature.nodes(structure, model, saved.proposal)
        post, mean_dof = _integrated(pooling, model, nodes, outside)
    if pooling.marginal:
        evidence, reml = nodes.log_integral, True
    evidence += frame.log_jacobian(model.n, reml) + groups.log_weight.sum() / 2

    between = noise * units.spread @ root
    square = jnp.pad(between, ((0, 0), (0, len(between) - len(root))))
    scale = safe_sqrt((between**2).sum(1))
    prior = frame.centre + outside @ best.mean, scale, None if pooling.diagonal else square
    # The error of the best mean, which is not the mixture's.
    mean_root = post.factor.rest.T / jnp.sqrt(integrated.deflation(post.dof))
    mean_root = outside @ jnp.column_stack([mean_root, post.mean - best.mean])
    each = _NO_POSTERIOR
    if request.outputs is not None:
        each = _posteriors(
            groups, model, units._replace(frame=frame), best, nodes, post, status, request
        )
    learned = Pooled(
        Prior.tree_unflatten(1, prior),
        noise.reshape(request.outputs or ()),
        None,
        each,
        evidence,
        saved.top.converged & good,
        saved.top.steps,
        mean_root @ mean_root.T,
        mean_dof=mean_dof,
    )
    if not request.joint:
        return only(learned)

    (levels, slope, rest), own = (
        post.factor,
        frame.unit * units.spread[np.array(pooling.varying or (0,))],
    )
    slope = own @ slope @ triangular.solve(outside, jnp.eye(len(outside)))
    noise_at = lambda root: (
        fit(structure._replace(reml=reml or pooling.integrate), model, root).noise
    )
    used = lambda node: lax.cond(node[1] > 0, noise_at, lambda _: jnp.zeros(()), node[0])
    noises = lax.map(used, (nodes.roots, nodes.weights)) / integrated.deflation(post.dof)
    return Population(
        learned,
        status,
        frame.centre + outside @ post.mean,
        post.level_means @ own.T,
        Blocked(Dense(own @ levels.T), slope, Dense(outside @ rest.T)),
        frame.unit * jnp.sqrt(post.noise),
        post.dof,
        Joint(*model[:3], units.spread, frame.inverse, nodes.roots, nodes.weights, noises),
    )


def only(learned: Pooled) -> Population:
    return Population._make([learned, None, None, None, _NO_FACTOR, None, None, _NO_JOINT])


def _integrated(
    pooling: Pooling, model: Model, nodes: Nodes, outside: Float[Array, "D D"]
) -> tuple[Moments, Float[Array, " D"]]:
    """The mixture, and the dof of each entry of the population's mean."""

    def variances(one: Moments) -> Float[Array, "2 D"]:
        each = ((outside @ one.factor.rest.T) ** 2).sum(1)
        return jnp.stack([each, 1 / each])

    post, (variance, precision) = quadrature.moments(pooling.structure, model, nodes, variances)
    # A Student-t's variance times its mean precision is dof / (dof - 2).
    excess = jnp.maximum(variance * precision / integrated.deflation(post.dof) - 1, _LEAST_EXCESS)
    return post, jnp.minimum(2 + 2 / excess, post.dof)


def _posteriors(
    groups: Groups,
    model: Model,
    units: Units,
    best: Fit,
    nodes: Nodes,
    post: Moments,
    status: Int[Array, ""],
    request: Request,
) -> Posterior:
    """Each group's marginal. Its evidence is that of the maximum, given the population's mean."""
    (frame, _, place), d = units, len(best.mean)
    outside, variance = frame.unit * frame.inverse, frame.unit**2 * best.noise
    explained = ((best.coupling @ jnp.append(-best.mean, 1)) ** 2).sum(1) / best.noise
    rss = (
        grouped.squares(groups, (frame.centre + outside @ best.mean)[:, None]) / variance
        - explained
    )
    jacobian = groups.log_weight - best.factor.levels.log_det() - groups.count * jnp.log(variance)
    evidence = student.log_density(rss, groups.count, None) + jacobian / 2
    magnitude = lax.stop_gradient(grouped.squares(groups, frame.centre[:, None]) / variance) ** 0.5

    # The basis is the distribution of a new group, at the centre of the nodes.
    typical = fit(request.pooling.structure, model, nodes.centre).factor.rest.colour(jnp.eye(d))
    parts = jnp.vstack([(place @ nodes.centre).T, typical.T])
    prior_root = jnp.sqrt(post.noise) * householder.full_rank(parts).T
    basis, sigma = (
        Basis(jnp.ones(d), outside @ prior_root[:, ::-1]),
        frame.unit * jnp.sqrt(post.noise),
    )

    levels, slope, rest = post.factor
    shared, own = rest.T + place @ slope @ rest.T, place @ levels.T
    upper = factors.cholesky(shared @ shared.mT + own @ own.mT)
    # A lower triangle becomes an upper one when its coordinates are reversed.
    R = factors.solve(upper, prior_root, transposed=True)[:, ::-1, ::-1]
    means = frame.centre + (post.mean + post.level_means @ place.T) @ outside.T
    origin = Origin.MIXTURE if request.pooling.integrate else Origin.FIT
    store = jax.vmap(integrated.stored, (0, None, 0, None, None, 0, 0, 0, 0, None))
    noise, statuses = (
        (sigma, post.dof, jnp.minimum(groups.count, post.dof)),
        jnp.maximum(status, groups.status),
    )
    evidence = evidence.reshape(-1, *request.outputs or ())
    return store(means, basis, R, *noise, magnitude, evidence, statuses, origin)


def declare(groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike) -> Population:
    (g, _, d), pooling = leading(groups.R).shape, request.pooling
    array: Any = lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    root = None if pooling.diagonal else pair_type((d, d), dtype)
    outputs, each = request.outputs, _NO_POSTERIOR
    if outputs is not None:
        one = integrated.stored_type(d, (d,), True, dtype)
        one = dataclasses.replace(one, log_evidence_per_output=array(*outputs))
        each = jax.tree.map(lambda a: array(g, *a.shape, dtype=a.dtype), one)
    learned = Pooled(
        Prior.tree_unflatten(1, (array(d), array(d), root)),
        array(*outputs or ()),
        None,
        each,
        array(),
        array(dtype=bool),
        array(dtype=jnp.int32),
        array(d, d),
        mean_dof=array(d) if pooling.integrate else None,
    )
    if not request.joint:
        return only(learned)
    q, nodes = pooling.structure.leading, lattice.MAX_NODES if pooling.integrate else 1
    grams = array(g, q, q), array(g, q, d + 1), array(d + 1, d + 1)
    joint = Joint(*grams, array(d, q), array(d, d), array(nodes, q, q), array(nodes), array(nodes))
    factor = Blocked(Dense(array(g, q, q)), array(g, q, d), Dense(array(d, d)))
    status = array(dtype=jnp.int32)
    return Population(learned, status, array(d), array(g, q), factor, array(), array(), joint)


def _declare(
    groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> tuple[Population, _Saved]:
    k, p = request.pooling.structure.size, len(request.pooling.structure.entries[0])
    pair: Any = lambda *shape: pair_type(shape, dtype)
    array: Any = jax.ShapeDtypeStruct
    top = Maximum(pair(p), pair(k, k), array((), bool), array((), jnp.int32))
    proposal = Proposal(pair(k, k), lattice.Logistic(pair(p), pair(p), array((p,), jnp.int32)))
    saved = _Saved(top, proposal if request.pooling.integrate else _NO_PROPOSAL)
    return declare(groups, sigma, request, dtype), saved


def kernel(
    groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> Kernel | None:
    structure = request.pooling.structure
    if max(leading(groups.R).shape[2], len(structure.entries[0])) > _MAX_NATIVE_SIZE:
        return None
    constants = {
        **request.pooling._asdict(),
        **POOLING._asdict(),
        **search.constants(request.options),
        **quadrature.CONSTANTS,
        "cells": structure.cells,
        "noise_floor": NOISE_FLOOR,
        "least_excess": _LEAST_EXCESS,
        "half_cauchy": integrated.HALF_CAUCHY,
    }
    return Kernel("learn_pooled", constants)


_OPERATION = Operation(_learn, _declare, kernel, resume=_resume)
