"""The operation behind `learn_pooled`: the best population, and each group's posterior in it.

`cpp/learning/pooling.h` is the same operation in C++.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from .. import _backend
from .._backend import Kernel, Operation, host
from .._base.pair import Precise, array_type, joined, leading, pair_type
from .._base.status import Status, nan_unless, worst
from .._linalg import factors, householder
from .._linalg.factors import Blocked, Dense
from .._model import student
from .._model.accuracy import POOLING
from .._model.posterior import Origin, Posterior, safe_sqrt
from .._model.prior import Prior
from .._model.problem import Basis
from . import groups as grouped
from . import integrated
from .ascent import Options
from .groups import Groups, GroupTerms, Pooling
from .learned import Pooled
from .population import Joint, Population
from .spectrum import NOISE_FLOOR
from .terms import lattice, quadrature, search
from .terms.model import Fit, fit, log_evidence
from .terms.quadrature import Moments, Nodes, Proposal
from .terms.search import Maximum

# With more weights than this, the time goes into large matrix products, which XLA does faster.
_MAX_NATIVE_SIZE = 300
_LEAST_EXCESS = 1e-8  # of a variance over the Gaussian's. Less is rounding error
# A kernel takes the same fields whatever is wanted, so what is not has None for each of its arrays.
_NO_PROPOSAL = Proposal._make([None, lattice.Logistic._make([None] * 4)])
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


@partial(host.jit, static_argnames="request")
def run(groups: Groups, sigma: ArrayLike | None, request: Request) -> Population:
    dtype = leading(groups.count).dtype
    return _backend.run(_OPERATION, groups, sigma, request=request, dtype=dtype)


def _learn(
    groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> tuple[Population, _Saved]:
    data = grouped.as_terms(groups, sigma, request.pooling)
    top, proposal = search.maximum(data.structure, data.model, request.options), _NO_PROPOSAL
    if request.pooling.integrate:
        proposal = quadrature.proposal(data.structure, data.model, top.root(data.structure))
    return _result(_Saved(top, proposal), data, request)


def _resume(
    saved: _Saved, groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> tuple[Population, _Saved]:
    data, (top, proposal) = (
        grouped.as_terms(groups, sigma, request.pooling),
        lax.stop_gradient(saved),
    )
    return _result(
        _Saved(search.followed(data.structure, data.model, top), proposal), data, request
    )


class _Solved(NamedTuple):
    best: Fit
    nodes: Nodes  # the maximum alone, unless the posterior is integrated
    post: Moments
    status: Int[Array, ""]


def _result(saved: _Saved, data: GroupTerms, request: Request) -> tuple[Population, _Saved]:
    (groups, structure, model, frame, spread, *_), pooling = data, request.pooling
    root = saved.top.root(structure)
    best = fit(structure, model, root)
    accurate = POOLING.accurate(best.noise, model.n, frame.condition)
    accurate &= ~frame.exact | (model.noise is not None)
    status = worst(Status.OK, valid=data.valid, proper=frame.determined, accurate=accurate)
    frame = frame._replace(unit=frame.unit * nan_unless(status < Status.IMPROPER))
    data = data._replace(frame=frame)

    evidence, mean_dof = log_evidence(structure, model, best), None
    nodes, post = Nodes(root[None], jnp.ones(1), root, evidence), quadrature.given(best)
    if pooling.integrate:
        nodes = quadrature.nodes(structure, model, saved.proposal)
        post, mean_dof = _integrated(data, nodes)
    solved, evidence = (
        _Solved(best, nodes, post, status),
        nodes.log_integral if pooling.marginal else evidence,
    )
    evidence += frame.log_jacobian(model.n, pooling.reml or pooling.marginal)

    sigma = frame.unit * jnp.sqrt(best.noise)
    between = sigma * spread @ root
    square = None if pooling.diagonal else jnp.pad(between, ((0, 0), (0, len(between) - len(root))))
    prior = frame.weights(best.mean), safe_sqrt((between**2).sum(1)), square
    # The error of the best mean, which is not the mixture's.
    error = post.factor.rest.T / jnp.sqrt(integrated.deflation(post.dof))
    error = frame.outside @ jnp.column_stack([error, post.mean - best.mean])
    learned = Pooled(
        Prior.tree_unflatten(1, prior),
        sigma.reshape(request.outputs or ()),
        None,
        _NO_POSTERIOR if request.outputs is None else _posteriors(data, solved, request),
        evidence + groups.log_weight.sum() / 2,
        saved.top.converged & (status < Status.IMPROPER),
        saved.top.steps,
        error @ error.T,
        mean_dof=mean_dof,
    )
    return _whole(learned, data, solved, pooling) if request.joint else only(learned), saved


def _whole(learned: Pooled, data: GroupTerms, solved: _Solved, pooling: Pooling) -> Population:
    """With the posterior of all the groups together, in the original units."""
    (_, nodes, post, status), frame = solved, data.frame
    levels, through, rest = post.factor
    effects = frame.unit * data.spread[np.array(pooling.varying or (0,))]
    structure = data.structure._replace(reml=pooling.reml or pooling.integrate)

    def noise(node: tuple[Array, Array]) -> Float[Array, ""]:
        root, weight = node
        return lax.cond(weight > 0, lambda: fit(structure, data.model, root).noise, lambda: 0.0)

    noises = lax.map(noise, (nodes.roots, nodes.weights)) / integrated.deflation(post.dof)
    grams = data.model.ZZ, data.model.ZX, data.model.gram
    return Population(
        learned,
        status,
        frame.weights(post.mean),
        post.level_means @ effects.T,
        Blocked(Dense(effects @ levels.T), effects @ through, Dense(frame.outside @ rest.T)),
        frame.unit * jnp.sqrt(post.noise),
        post.dof,
        Joint(*grams, frame.unit * data.spread, frame.outside, nodes.roots, nodes.weights, noises),
    )


def only(learned: Pooled) -> Population:
    return Population._make([learned, None, None, None, _NO_FACTOR, None, None, _NO_JOINT])


def _integrated(data: GroupTerms, nodes: Nodes) -> tuple[Moments, Float[Array, " D"]]:
    """The mixture, and the dof of each entry of the population's mean."""

    def variances(one: Moments) -> Float[Array, "2 D"]:
        each = ((data.frame.outside @ one.factor.rest.T) ** 2).sum(1)
        return jnp.stack([each, 1 / each])

    post, (variance, precision) = quadrature.moments(data.structure, data.model, nodes, variances)
    # A Student-t's variance times its mean precision is dof / (dof - 2).
    excess = jnp.maximum(variance * precision / integrated.deflation(post.dof) - 1, _LEAST_EXCESS)
    return post, jnp.minimum(2 + 2 / excess, post.dof)


def _posteriors(data: GroupTerms, solved: _Solved, request: Request) -> Posterior:
    """Each group's marginal. Its evidence is that of the maximum, given the population's mean."""
    (groups, structure, model, frame, _, place, _), (best, nodes, post, status) = data, solved
    d, variance = len(best.mean), frame.unit**2 * best.noise
    squares = lambda v: grouped.squares(groups, frame.weights(v)[:, None]) / variance
    explained = ((best.coupling @ jnp.append(-best.mean, 1)) ** 2).sum(1) / best.noise
    jacobian = groups.log_weight - best.factor.levels.log_det() - groups.count * jnp.log(variance)
    evidence = (
        student.log_density(squares(best.mean) - explained, groups.count, None) + jacobian / 2
    )

    # The basis is the distribution of a new group, at the centre of the nodes.
    typical = fit(structure, model, nodes.centre).factor.rest.colour(jnp.eye(d))
    parts = jnp.vstack([(place @ nodes.centre).T, typical.T])
    prior_root = jnp.sqrt(post.noise) * householder.full_rank(parts).T
    levels, through, rest = post.factor
    shared, alone = rest.T + place @ through, place @ levels.T
    upper = factors.cholesky(shared @ shared.mT + alone @ alone.mT)
    return jax.vmap(integrated.stored, (0, None, 0, None, None, 0, 0, 0, 0, None))(
        frame.weights(post.mean + post.level_means @ place.T),
        # A lower triangle becomes an upper one when its coordinates are reversed.
        Basis(jnp.ones(d), frame.outside @ prior_root[:, ::-1]),
        factors.solve(upper, prior_root, transposed=True)[:, ::-1, ::-1],
        frame.unit * jnp.sqrt(post.noise),
        post.dof,
        jnp.minimum(groups.count, post.dof),
        lax.stop_gradient(squares(jnp.zeros(d))) ** 0.5,
        evidence.reshape(-1, *request.outputs or ()),
        jnp.maximum(status, groups.status),
        Origin.MIXTURE if request.pooling.integrate else Origin.FIT,
    )


def declare(groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike) -> Population:
    (g, _, d), pooling = leading(groups.R).shape, request.pooling
    array = lambda *shape, dtype=dtype: array_type(shape, dtype)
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
    pair: Callable[..., Precise] = lambda *shape: pair_type(shape, dtype)
    top = Maximum(pair(p), pair(k, k), array_type((), bool), array_type((), jnp.int32))
    logistic = lattice.Logistic(pair(p), pair(p), array_type((p,), jnp.int32), None)
    proposal = Proposal(pair(k, k), logistic)
    saved = _Saved(top, proposal if request.pooling.integrate else _NO_PROPOSAL)
    return declare(groups, sigma, request, dtype), saved


def kernel(
    groups: Groups, sigma: Array | None, request: Request, dtype: DTypeLike
) -> Kernel | None:
    structure = request.pooling.structure
    if leading(groups.R).shape[2] > _MAX_NATIVE_SIZE:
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
