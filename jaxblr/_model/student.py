"""The Student-t formulas that JAX lacks. All take float64, and `dof=None` means Gaussian.

So does `dof=inf`, but None spares the work where that is known while tracing. The formulas
that ask for a `namespace` also answer tables, in NumPy.
"""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import digamma, ndtr, ndtri
from jaxtyping import Array, Float

from .._linalg.factors import namespace

Number = Float[Array, "..."]

# The exp-sinh rule for integrals over (0, inf) of functions that decay on a scale near 1.
_STEP = 1 / 12
_GRID = _STEP * np.arange(-45, 23)
_NODES = np.exp(np.pi / 2 * np.sinh(_GRID))
_WEIGHTS = _STEP * np.pi / 2 * np.cosh(_GRID) * _NODES
_AT_ONCE = 1024  # how many such integrals are in memory

# Stirling's series for log Γ(x), in powers of 1 / x². From x = 8 on it is right to rounding error.
_STIRLING = 1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12
_SHIFT = 8


def finite(dof: Number) -> Number:
    """Replace infinity by a number at which every formula has reached its Gaussian limit."""
    return namespace(dof).minimum(dof, 1e40)


def _log_gamma_ratio(a: Number, h: Number | float) -> Number:
    """log(Γ(a + h) / (Γ(a) a^h)), by Stirling's series after a few steps of Γ(x + 1) = x Γ(x).

    A difference of two log-gammas would cancel, and XLA splits each into dozens of small kernels.
    """
    xp = namespace(a, h)
    h, x = xp.asarray(h), a + _SHIFT
    steps = xp.log1p(h[..., None] / (a[..., None] + np.arange(_SHIFT))).sum(-1)
    series = lambda x: reduce(lambda total, c: total * x**-2 + c, _STIRLING) / x
    stirling = (x + h - 0.5) * xp.log1p(h / x) - h + series(x + h) - series(x)
    return stirling + h * xp.log1p(_SHIFT / a) - steps


def log_density(squares: Number, n: Number | float, dof: Number | None) -> Number:
    """The log density of a standard n-variate Student-t at a point of squared norm `squares`.

    At `dof=0` the mixing measure is dv/v, which has no normalising constant.
    """
    constant = -n / 2 * math.log(2 * math.pi)
    if dof is None:
        return constant - squares / 2
    xp, zero = namespace(squares, n, dof), dof == 0
    nu = xp.where(zero, 2.0, finite(dof))
    gammas = _log_gamma_ratio(nu / 2, n / 2)  # at dof=0, that is log Γ(1 + n / 2)
    proper = gammas - (nu + n) / 2 * xp.log1p(squares / nu)
    half, total = xp.where(zero, n / 2, 1.0), xp.where(zero, squares / 2, 1.0)
    proper = xp.where(dof == xp.inf, -squares / 2, proper)
    return constant + xp.where(zero, gammas - xp.log(half) - half * xp.log(total), proper)


def entropy(n: Number, dof: Number) -> Number:
    """That of a standard n-variate Student-t."""
    a, h = finite(dof) / 2, n / 2
    large = a > 1e3  # where the difference of two digammas would cancel
    big, small = jnp.where(large, a, 1.0), jnp.where(large, 1.0, a)
    series = jnp.log1p(h / big) + h / big / (big + h) * (1 / 2 + (1 / big + 1 / (big + h)) / 12)
    difference = jnp.where(large, series, digamma(small + h) - digamma(small))
    return (a + h) * difference - log_density(jnp.zeros(()), n, dof)


def noise_ratio(rss: Number, n: Number, prior_dof: Number | None) -> Number:
    """The posterior's squared noise scale over sigma_y², given n free residuals."""
    if prior_dof is None:
        return jnp.ones_like(rss)
    ratio = (finite(prior_dof) + rss) / (finite(prior_dof) + n)
    return namespace(ratio).where(prior_dof == jnp.inf, 1, ratio)


def updated_noise(rss: Number, n: Number, prior_dof: Number) -> tuple[Number, Number]:
    """The posterior's noise scale over sigma_y, and its degrees of freedom."""
    ratio = noise_ratio(rss, n, prior_dof)
    return namespace(ratio).sqrt(ratio), prior_dof + n


def inflate(value: Number, dof: Number, power: float) -> Number:
    """Turn a scale into an SD (power 1/2), or a scale matrix into a covariance (power 1)."""
    xp, heavy = namespace(value, dof), dof <= 2
    ratio = 1 + 2 / (xp.where(heavy, 3.0, finite(dof)) - 2)
    return xp.where(heavy & (abs(value) > 0), xp.copysign(xp.inf, value), value * ratio**power)


def _log_cosh(x: Number) -> Number:
    near = jnp.minimum(x, 20.0)
    return jnp.log1p(2 * jnp.sinh(near / 2) ** 2) + (x - near)


def _mills(x: Float[Array, ""], dof: Float[Array, ""]) -> Float[Array, ""]:
    """The integral of cosh^-dof from x >= 0 on, over its value at x.

    With t = sqrt(dof) sinh(x), the density of x is proportional to cosh(x)^-dof. That is smooth
    and log-concave for every dof, so quadrature gives its tail.
    """
    width = lax.stop_gradient(1 / (dof * jnp.tanh(x) + jnp.sqrt(dof) / jnp.sqrt(1 + 1 / dof)))
    decay = dof * (_log_cosh(x) - _log_cosh(x + width * _NODES))
    return width * (_WEIGHTS * jnp.exp(decay)).sum()


def cdf(t: Number, dof: Number | None) -> Number:
    """P(T <= t) for a finite t. Far below 0 it keeps its relative accuracy."""
    if dof is None:
        return ndtr(t)

    @jax.checkpoint
    def tail(entry: tuple[Array, Array]) -> Array:
        x, dof = entry
        return jnp.exp(-dof * _log_cosh(x)) * _mills(x, dof)

    dof, negative = finite(dof), t < 0
    x = jnp.arcsinh(jnp.where(negative, -t, t) / jnp.sqrt(dof))
    entries = x.ravel(), jnp.broadcast_to(dof, x.shape).ravel()
    tails = lax.map(tail, entries, batch_size=_AT_ONCE).reshape(x.shape)
    tails /= 2 * jnp.vectorize(_mills)(0.0, dof)
    return jnp.where(negative, tails, 1 - tails)


def upper_quantile(tail: Float[Array, ""], dof: Float[Array, ""] | None) -> Float[Array, ""]:
    """The t with P(T > t) = tail, for a tail of at most 1/2. It is differentiable in dof.

    The density of the x in `_mills` is log-concave, so Newton's method converges.
    """
    z = -ndtri(tail)
    if dof is None:
        return z
    dof = finite(dof)
    root = jnp.sqrt(dof)
    log_peak = log_density(jnp.zeros(()), 1.0, dof) + jnp.log(root)

    def newton(_: Array, x: Array) -> Array:
        mills = _mills(x, dof)
        return abs(x + mills * (log_peak - dof * _log_cosh(x) + jnp.log(mills / tail)))

    return root * jnp.sinh(lax.fori_loop(0, 7, newton, z / root))


def interval(
    mean: Number, scale: Number, dof: Float[Array, ""] | None, tail: Float[Array, ""]
) -> tuple[Number, Number]:
    """The central interval around a mean, given its scale and degrees of freedom."""
    quantile = upper_quantile(jnp.where((tail > 0) & (tail <= 0.5), tail, jnp.nan), dof)
    half = jnp.where((scale == 0) & jnp.isinf(quantile), 0, quantile * scale)
    return mean - half, mean + half
