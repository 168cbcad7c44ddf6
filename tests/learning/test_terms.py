"""The model of terms, against one dense Gaussian, JAX's own derivatives and its sparse form."""

import itertools
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import jaxblr as blr
from jaxblr._backend import library
from jaxblr._learning import marginal
from jaxblr._learning.groups import Pooling, groups_of
from jaxblr._learning.mixed import limits
from jaxblr._learning.mixed import sums as sparse_terms
from jaxblr._learning.mixed.sums import GroupedRows, Sums, pairs
from jaxblr._learning.mixed.system import Fit, Fixed, System
from jaxblr._learning.terms import model, scores

from .. import survey


class Term(NamedTuple):
    columns: np.ndarray
    level: np.ndarray
    diagonal: bool = False

    @property
    def levels(self):
        return int(self.level.max()) + 1

    @property
    def cells(self):
        return (1,) * self.columns.shape[1] if self.diagonal else (self.columns.shape[1],)


def design(seed=0, n=90):
    """A line for each level of two crossed factors, and a factor nested in the first."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=n) + 2])
    a, b, inner = rng.integers(5, size=n), rng.integers(4, size=n), rng.integers(2, size=n)
    terms = [Term(X, a), Term(X, b, diagonal=True), Term(X[:, :1], 2 * a + inner)]
    y = X @ [3, 1] + 0.5 * rng.normal(size=n)
    for term in terms:
        y += (term.columns * rng.normal(size=(term.levels, len(term.columns.T)))[term.level]).sum(1)
    return X, y, terms


def defined(X, y, terms, reml):
    """The model as `terms/model.py` takes it, with the first term leading."""
    Zs = [GroupedRows(t.level, t.columns, t.levels).matrix().toarray() for t in terms]
    widths, d = [t.columns.shape[1] for t in terms], X.shape[1]
    shapes = [(t.levels, q) for t, q in zip(terms, widths)]
    structure = model.Structure(sum((t.cells for t in terms), ()), widths[0], (*shapes[1:],), reml)
    rest, lead = np.column_stack([*Zs[1:], X, y]), Zs[0].reshape(len(y), *shapes[0])
    effect = [first + np.arange(n * q) % q for first, (n, q) in zip(np.cumsum(widths), shapes[1:])]
    counts, m = np.repeat([float(t.levels) for t in terms], widths), rest.shape[1] - 1
    fields = {
        "ZZ": np.einsum("ngi,ngj->gij", lead, lead),
        "ZX": np.einsum("ngi,nm->gim", lead, rest),
        "gram": rest.T @ rest,
        "effect": np.concatenate([*effect, np.zeros(d, int)]),
        "flat": np.arange(m) >= m - d,
        "n": np.float64(len(y)),
        "spare": len(y) - counts.sum() - d,
        "counts": counts,
        "columns": np.eye(len(counts)),
        "signal": np.diag(counts / len(y)),
        "tail": np.ones(len(counts)),
    }
    return structure, model.Model(**jax.device_put(fields))


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.slow
def test_the_gradient_and_the_hessian_are_those_of_the_evidence(x64, reml):
    X, y, terms = design()
    # Here the leading term has two effects, and so has one of the others.
    terms[1] = terms[1]._replace(diagonal=False)
    structure, data = defined(X, y, terms, reml)
    if not reml:
        data = data._replace(noise=np.float64(0.3), noise_dof=np.float64(5))
    x = np.array([0.9, 0.3, 1.2, 0.7, -0.4, 1.1, 0.6])
    height = lambda x: model.evidence(structure, data, structure.root(x))
    expected = jax.jit(lambda x: (height(x), jax.grad(height)(x), jax.hessian(height)(x)))(x)
    for a, b in zip(jax.jit(scores.derivatives, static_argnums=0)(structure, data, x), expected):
        assert_allclose(a, b, 1e-8, 1e-9)


def test_the_sparse_system_has_the_evidence_of_the_definition(x64, monkeypatch):
    """With no term eliminated, with one that the others cross, and with all."""
    X, y, terms = design()
    roots = [np.array([[0.9, 0.3], [0.3, 1.2]]), np.diag([0.7, 1.1]), np.array([[0.6]])]
    structure, data = defined(X, y, terms, True)
    root = linalg.block_diag(*roots)
    expected = jax.jit(model.evidence, static_argnums=0)(structure, data, root)

    rows, Zs = np.column_stack([X, y]), [GroupedRows(t.level, t.columns, t.levels) for t in terms]
    products = [Zs[a].products(Zs[b]) for a, b in pairs(3)]
    ZX = [Z.matrix().T @ rows for Z in Zs]
    sums = Sums([Z.squares() for Z in Zs], products, ZX, rows.T @ rows)
    shapes = [sparse_terms.Term(str(i), t.levels, t.cells) for i, t in enumerate(terms)]
    for chosen in [], [0], [0, 2], [1, 2], [0, 1, 2]:
        monkeypatch.setattr(limits, "eliminated", lambda _, chosen=chosen: chosen)
        system = System(shapes, sums, Fixed(0, 2, len(y), None, True))
        assert_allclose(Fit(system, np.linalg.solve(system.units, root)).value, expected, 1e-12)


BLOCKS = np.repeat([0, 0, 1, 2], [1, 4, 3, 3])
FLAT_INTERCEPT = np.r_[np.inf, np.ones(10)]


def blocked(kind, n=30):
    """Rows for `BLOCKS`, and which of them exist."""
    rng = np.random.default_rng(3)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 10))])
    if kind == "dummies":
        X[:, 1:] = np.hstack([np.eye(k)[rng.integers(k, size=n)] for k in (4, 3, 3)])
    if kind == "empty block":
        X[:, -3:] = 0
    if kind == "rivals":
        X[:, 1:5] *= [10, 10, 10, 0]
        X[:, 5:8] = X[:, 1:4] + 0.1 * X[:, 5:8]
    y = X @ (rng.normal(size=11) * np.array([1, 0.3, 0])[BLOCKS]) + rng.normal(size=n)
    y[0] = np.nan if kind == "nan" else y[0]
    return X, y, np.arange(n) < {"one spare row": 12, "wide": 8, "no rows": 0}.get(kind, n)


# Three blocks are integrated on a grid. Four take lattices, or chains if their scales interact.
both_integrals = pytest.mark.parametrize("split", [0, 1], ids=["three", "four"])


def learned_blocks(X, y, mask, split, order=slice(None), numbers=(0, 1, 2, 3), **options):
    blocks = np.array(numbers)[BLOCKS + split * (np.arange(11) > 8)][order]
    prior = blr.Prior(0.1, FLAT_INTERCEPT[order])
    return blr.learn(X[:, order], y, prior, blocks=blocks, mask=mask, **options)


@pytest.mark.parametrize("mode, blocks", [("shared", [0] * 11), ("ard", list(range(11)))])
def test_one_scale_and_ard_are_cases_of_blocks(x64, mode, blocks):
    (X, y, _), prior = blocked("plain", 60), blr.Prior(0.1, FLAT_INTERCEPT)
    special, general = (
        blr.learn(X, y, prior, scale_mode=mode),
        blr.learn(X, y, prior, blocks=blocks),
    )
    assert_allclose(general.log_evidence, special.log_evidence, 1e-12)
    assert_allclose(general.prior.scale, special.prior.scale, 1e-6, 1e-9)
    if mode == "shared":  # ARD has a hyperprior of its own
        apart = (general.posterior.mean - special.posterior.mean) / special.posterior.std
        assert_allclose(apart, 0, atol=0.01)
        assert_allclose(general.posterior.std, special.posterior.std, 1e-3)


@pytest.mark.parametrize("signal", [30, 1000])
@pytest.mark.parametrize("spare", [1, 2])
def test_intervals_of_blocks_hold_a_strong_signal_with_few_spare_rows(x64, spare, signal):
    """The noise is then in doubt by orders of magnitude, and so are all the ratios together."""
    rng, blocks = np.random.default_rng(0), np.repeat([0, 1, 2], [4, 3, 3])
    X, w = rng.normal(size=(600, 10 + spare, 10)), signal * rng.normal(size=(600, 10))
    y = np.einsum("bnd,bd->bn", X, w) + rng.normal(size=X.shape[:2])
    lower, upper = jax.vmap(partial(blr.learn, blocks=blocks))(X, y).posterior.interval()
    assert 0.93 < ((lower < w) & (w < upper)).mean() < 0.99


@pytest.mark.accuracy
@pytest.mark.parametrize("others", [0, 1, 2])
def test_either_of_two_equal_blocks_may_explain_y(x64, others):
    """The posterior has a peak for each, so by symmetry each gets half, and as large an SD."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 1))
    y, X = 1000 * x[:, 0] + rng.normal(size=30), np.c_[x, x, rng.normal(size=(30, others))]
    post = blr.learn(X, y, blocks=np.arange(2 + others)).posterior
    assert (post.std[:2] > 450).all() and (abs(post.mean - 500) < 0.1 * post.std)[:2].all()


@pytest.mark.accuracy
def test_the_smallest_column_of_a_block_may_carry_the_signal(x64):
    rng = np.random.default_rng(0)
    X, units = rng.normal(size=(40, 4)), np.array([1, 1e-12, 1, 1e-10])
    y = X.sum(1) + 0.01 * rng.normal(size=40)
    post = blr.learn(X * units, y, blocks=[0, 0, 1, 1]).posterior
    assert_allclose(post.mean * units, np.linalg.lstsq(X, y)[0], 1e-4)


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "kind, seeds",
    [
        ((6, "float64", "known"), [22000771, 22000790, 22000803, 22000618]),  # peaks far apart
        ((6, "float64", "unknown"), [22000901, 22000921, 22000984]),  # mostly no spare rows
        ((3, "float32", "unknown"), [22500456]),  # only a pinned column could fit y exactly
    ],
    ids=str,
)
def test_blocks_have_the_exact_integral_on_awkward_rows(kind, seeds):
    assert set(survey.verdicts("integrated blocks", kind, seeds)) == {"right"}


@pytest.mark.parametrize(
    "kind, seeds",
    [
        ((5, "float32", "unknown"), [30000080, 30000087, 30000103]),
        ((10, "float64", "known"), [30000406, 30000411, 30000418]),
        ((10, "float64", "unknown"), [30000479]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_four_blocks_have_the_exact_integral_where_lattices_miss_it(kind, seeds):
    assert set(survey.verdicts("integrated blocks, four", kind, seeds)) == {"right"}


@both_integrals
def test_the_order_of_blocks_does_not_matter(x64, split):
    first, numbers = learned_blocks(*blocked("dummies"), split), np.array([1, 2, 0, 3])
    other = learned_blocks(*blocked("dummies"), split, slice(None, None, -1), numbers)
    assert_allclose(other.block_scales[numbers[: 3 + split]], first.block_scales, 1e-6)
    assert_allclose(other.posterior.mean[::-1], first.posterior.mean, 1e-6)
    assert_allclose(other.posterior.std[::-1], first.posterior.std, 1e-6)


@pytest.mark.native
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"sigma_y": 0.8, "noise_dof": 4}], ids=str)
@both_integrals
def test_both_paths_agree_on_blocks(x64, split, options):
    kinds = "plain", "dummies", "empty block", "one spare row", "wide", "rivals", "no rows", "nan"
    batch = [np.stack(a) for a in zip(*map(blocked, kinds))]

    def readings():
        learned = jax.vmap(partial(learned_blocks, split=split, **options))(*batch)
        post, at_maximum = learned.posterior, (learned.block_scales, learned.log_evidence)
        # A derivative comes from JAX and its point from the kernel, so even the factors must agree.
        factor = jax.numpy.where(post.status[:, None, None] == 0, post._state.factor.high, 0)
        return *at_maximum, learned.converged, post.status, post.mean, post.std, factor

    with library.forced("jax"):
        expected = readings()
    assert expected[3].tolist() == [0] * 6 + [blr.Status.IMPROPER, blr.Status.INVALID_INPUT]
    for instructions in library.instruction_sets():
        with library.forced(instructions):
            for a, b in zip(readings(), expected):
                assert_allclose(a, b, 1e-4, 1e-6)


@pytest.mark.slow
@both_integrals
def test_the_gradient_of_a_posterior_passes_through_the_blocks_scales(x64, split):
    (X, y, mask), h = blocked("plain"), 1e-5
    moments = lambda post: jax.numpy.append(post.mean, post.std)
    fit, step = (
        jax.jit(lambda y: moments(learned_blocks(X, y, mask, split).posterior)),
        np.cos(np.arange(30)),
    )
    expected = (fit(y + h * step) - fit(y - h * step)) / (2 * h)
    # The nodes move in the differences and not in the derivative, by the quadrature's error.
    assert_allclose(jax.jacrev(fit)(y) @ step, expected, atol=0.01 * abs(expected).max())


def population(X, y, ids, diagonal=False, integrate=True):
    summaries = blr.summarize_groups(X, y, ids, ids.max() + 2)
    pooling = Pooling(diagonal, tuple(range(X.shape[1])), True, integrate, integrate)
    return marginal.pooled(groups_of(summaries), None, pooling, "shared")


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("groups, balanced", [(3, True), (4, False), (12, False)])
def test_the_order_of_a_populations_columns_does_not_matter(x64, diagonal, groups, balanced):
    rng, ids = np.random.default_rng(groups), np.arange(12 * groups) // 12
    X = np.column_stack([ids**0, rng.normal(size=(len(ids), 3))])
    X = np.tile(X[:12], (groups, 1)) if balanced else X
    y = (X * ([1, 0.5, 0, 0] * rng.normal(size=(groups, 4)))[ids]).sum(1) + rng.normal(
        size=len(ids)
    )
    first = population(X, y, ids, diagonal).learned
    sd = np.sqrt(np.diag(first.mean_cov))
    for order in map(list, list(itertools.permutations(range(4)))[1::4]):
        other = population(X[:, order], y, ids, diagonal).learned
        assert_allclose(other.log_evidence, first.log_evidence, atol=2e-3)
        assert_allclose(np.sqrt(np.diag(other.mean_cov)), sd[order], 2e-3)


@pytest.mark.accuracy
def test_a_total_has_the_variance_of_the_joint_mixture(x64):
    X, y, (term, *_) = design(2, 40)
    found = population(X, y, term.level)
    joint, rng = found.joint, np.random.default_rng(0)
    # Level 5 has no rows, and stands for two new groups.
    total, level = np.array([0, 0, 0, 1, 1, 1]), np.array([0, 1, 4, 2, 5, 5])
    new = rng.normal(size=(6, 2)) + np.array([3, 6])
    groups = np.r_[term.level, level[:-1], 6]
    means, covs = [], []
    unit = np.sqrt(np.linalg.lstsq(X, y)[1][0] / 40)
    for root in joint.spread / unit @ joint.roots:
        rows = np.vstack([X, new])
        K = (rows @ root @ root.T @ rows.T) * (groups == groups[:, None])
        # Universal kriging.
        system = np.block([[K[:40, :40] + np.eye(40), X], [X.T, np.zeros((2, 2))]])
        right = np.vstack([K[:40, 40:], new.T])
        solved = np.linalg.solve(system, np.column_stack([right, np.r_[y, 0, 0]]))
        means.append(y @ solved[:40, :-1])
        covs.append((K[40:, 40:] - right.T @ solved[:, :-1]) * (y @ solved[:40, -1]) / 36)
    cov = np.average(covs, 0, joint.weights) + np.cov(
        np.transpose(means), aweights=joint.weights, ddof=0
    )
    sums = np.eye(2)[total]
    assert_allclose(found.factor.variances(level, new, new) * 38 / 36, np.diag(cov), 1e-7)
    assert_allclose(
        new @ found.mean + (new * found.deviations[level]).sum(1), joint.weights @ means
    )
    expected = np.diag(sums.T @ cov @ sums) / (np.diag(cov) @ sums)
    assert_allclose(found.dependence(total, level, new), expected, 1e-7)
