"""All that the candidates of `screen` share: the covariates, their prior and the outputs.

Let Q be an orthonormal basis of the weighted X. A column c has the coordinates a = Q'c in it, and
the rest c - Q a. No weights can fit the rest. Of a, the prior leaves the residuals L a, so

    the minimum over u of  |c - X T u|² + sigma² |P u|²  is  |c - Q a|² + |L a|².

Only the small matrix L depends on the prior and on the noise. So one product with the candidates
serves all outputs, even if each has its own.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.rows import Rows
from .._base.status import worst
from .._linalg import triangular
from . import accuracy, student
from .conditioning import Settings


class Model(NamedTuple):
    """The settings in float64. An axis #K has the length 1 if the outputs share their factor."""

    mean: Float[Array, "D K"]
    T: Float[Array, "#K D D"]
    flat: Bool[Array, "#K D"]
    sigma: Float[Array, " #K"]
    noise_dof: Float[Array, ""]  # infinite if the noise is known
    valid: Bool[Array, " K"]


def model(settings: Settings, d: int, k: int) -> Model:
    prior, sigma, noise_dof = jax.tree.map(lambda a: a.astype(jnp.float64), settings)
    bases = prior._basis if prior._per_output else jax.tree.map(lambda a: a[None], prior._basis)
    unpacked = lambda basis: (basis.apply(jnp.eye(d)), basis.flat(d), (basis.scale >= 0).all())
    T, flat, valid = jax.vmap(unpacked)(bases)
    count = max(len(T), sigma.size)
    mean = jnp.broadcast_to(prior.mean.T, (k, d)).T
    noise_dof = jnp.float64(jnp.inf) if noise_dof is None else noise_dof
    valid &= jnp.isfinite(mean).all(0) & (sigma > 0) & (sigma < jnp.inf) & (noise_dof >= 0)
    T, flat = jnp.broadcast_to(T, (count, d, d)), jnp.broadcast_to(flat, (count, d))
    return Model(mean, T, flat, jnp.broadcast_to(sigma, (count,)), noise_dof, valid)


class Covariates(NamedTuple):
    """The fit without a candidate. Below, e is the weighted y - X m for the prior mean m."""

    roots: Float[Array, " N"]  # of the weights, with 0 for a row that does not exist
    probes: Float[Array, "N D+K"]  # Q, and then the rest of each e
    # From coordinates to the 2 D residuals that L gives, and then to the D terms that cancel in
    # them, each as its weight times the norm of its column.
    maps: Float[Array, "#K D 3*D"]
    residuals: Float[Array, "2*D K"]  # L Q'e
    sigma: Float[Array, " K"]
    rss: Float[Array, " K"]  # in units of sigma², and so is the next
    magnitude: Float[Array, " K"]  # as in `accuracy.Sensitivity`, and so is the next
    condition: Float[Array, " K"]
    free: Float[Array, " K"]  # the rows less the flat weights
    flat_gain: Float[Array, " K"]  # see `flat_gain`
    noise_dof: Float[Array, ""]
    saturated: Bool[Array, ""]  # whether X has the rank N, and so explains any column
    status: Int[Array, " K"]


def flat_gain(rss: Array, free: Array, noise_dof: Array) -> Float[Array, "..."]:
    """What the log density of the residuals gains when one more flat weight uses up a row."""
    rss = jnp.where(noise_dof == jnp.inf, 0.0, rss)  # its two terms would cancel
    free = jnp.where(noise_dof + free > 1, free, 2.0)  # or else that fit is improper
    return student.log_density(rss, free - 1, noise_dof) - student.log_density(rss, free, noise_dof)


def covariates(rows: Rows, settings: Settings) -> Covariates:
    _, d, k = rows.sizes
    mean, T, flat, sigma, noise_dof, valid = model(settings, d, k)
    (X, Y), count = rows.weighted(), rows.tally()[0]
    x_norms = (X * X).sum(0)
    y_norms = (Y * Y).sum(0) + x_norms @ mean**2

    # A pinned weight's column explains nothing.
    Q, R = _orthonormal(jnp.where((T != 0).any((0, 2)), X, 0))
    along, rest = _project(Q, Y - X @ mean)
    maps, condition, proper = jax.vmap(partial(_shrinkage, R, x_norms))(T, flat, sigma)
    mapped = along.T @ maps[0] if len(maps) == 1 else jnp.einsum("dk,kdj->kj", along, maps)
    residuals, terms = jnp.split(mapped, [2 * d], axis=1)

    rss = ((rest * rest).sum(0) + (residuals**2).sum(1)) / sigma**2
    magnitude = (y_norms + (terms**2).sum(1)) / sigma**2
    free = count - flat.sum(1)
    misfit = rss / student.noise_ratio(rss, free, noise_dof)
    most_misfit = accuracy.limits(jnp.float64, d).most_misfit
    status = worst(
        0,
        valid=valid & jnp.isfinite(x_norms).all() & jnp.isfinite(y_norms),
        proper=proper & (noise_dof + free > 0),
        accurate=settings.prior._root is None or misfit <= most_misfit**2,
    )
    each = lambda a: jnp.broadcast_to(a, (k,))
    return Covariates(
        roots=jnp.where(rows.live(), jnp.sqrt(rows.precisions()), 0.0),
        probes=jnp.hstack([Q, rest]),
        maps=maps,
        residuals=residuals.T,
        sigma=each(sigma),
        rss=rss,
        magnitude=magnitude,
        condition=each(condition),
        free=each(free),
        flat_gain=flat_gain(rss, free, noise_dof),
        noise_dof=noise_dof,
        saturated=triangular.determined(R).sum() >= count,
        status=status,
    )


def _shrinkage(
    R: Float[Array, "D D"],
    x_norms: Float[Array, " D"],
    T: Float[Array, "D D"],
    flat: Bool[Array, " D"],
    sigma: Float[Array, ""],
) -> tuple[Float[Array, "D 3*D"], Float[Array, ""], Bool[Array, ""]]:
    """One map, its squared condition number, and whether its fit is proper."""
    d, ridge = len(R), jnp.where(flat, 0.0, sigma)
    Q, U = _orthonormal(jnp.vstack([R @ T, jnp.diag(ridge)]))
    along, L = _project(Q, jnp.eye(2 * d, d))

    # A lost pivot gets the size of its rounding, which makes the condition number huge.
    norms, lost = x_norms @ T**2, ~triangular.determined(U)
    sizes = jnp.sqrt(norms + ridge**2)
    U += jnp.diag(jnp.where(lost, jnp.where(sizes > 0, accuracy.EPS * sizes, 1.0), 0.0))
    inverse = triangular.solve(U, jnp.eye(d), once=True)
    per_weight = sizes**2 * (inverse**2).sum(1)
    undetermined = flat & (lost | (per_weight > accuracy.RANK_TOLERANCE**-2))
    terms = jnp.sqrt(norms)[:, None] * (inverse @ along)
    return jnp.vstack([L, terms]).T, per_weight.sum(), ~undetermined.any()


def _project(
    Q: Float[Array, "N D"], A: Float[Array, "N *M"]
) -> tuple[Float[Array, "D *M"], Float[Array, "N *M"]]:
    """The coordinates of A in Q, and its rest. The second step removes what the first rounded."""

    # In a loop, XLA cannot compute the first rest twice and round it differently.
    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        along, rest = state
        more = Q.T @ rest
        return along + more, rest - Q @ more

    return lax.fori_loop(0, 2, step, (jnp.zeros((Q.shape[1], *A.shape[1:])), A))


def _orthonormal(A: Float[Array, "N D"]) -> tuple[Float[Array, "N D"], Float[Array, "D D"]]:
    """A = Q R by Gram and Schmidt's method. Q has zeros for a column in which nothing is new."""
    n, d = A.shape

    def add(basis: Float[Array, "D N"], step: tuple[Array, Array]) -> tuple[Array, Array]:
        j, column = step
        along, rest = _project(basis.T, column)
        pivot = jnp.linalg.norm(rest)
        new = pivot > accuracy.rounding(n) * jnp.linalg.norm(column)
        basis = basis.at[j].set(jnp.where(new, rest / pivot, 0.0))
        return basis, along.at[j].set(jnp.where(new, pivot, 0.0))

    basis, R = lax.scan(add, jnp.zeros((d, n)), (jnp.arange(d), A.T))
    return basis.T, R.T
