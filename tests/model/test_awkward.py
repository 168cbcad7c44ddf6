"""No answer is silently wrong."""

from types import SimpleNamespace

import mpmath
import pytest
from numpy.testing import assert_allclose

from .. import exact

pytest.importorskip("flint")

from .. import awkward, survey
from ..survey import fits
from ..survey.family import FEATURES


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "kind, route",
    [
        ((2, "float32", "unknown"), awkward.by_fit),
        ((5, "float64", "known"), awkward.by_fit),
        ((10, "float32", "known"), awkward.by_summaries),
        ((5, "float64", "unknown"), awkward.by_summaries),
        ((5, "float32", "unknown"), awkward.by_updates),
    ],
)
def test_every_result_is_right_or_flagged(kind, route):
    verdicts, _ = awkward.survey(kind, 100, [route])
    ours, solved = verdicts[route.__name__], verdicts["Householder QR"] == "right"
    assert "wrong" not in ours and "wrong" in verdicts["textbook"]
    assert (ours[solved] == "flagged").sum() <= 1


OF_ALL_SIZES = [name for name, (one, _) in survey.FAMILIES.items() if one.features is FEATURES]
OF_FEW_SIZES = [name for name in survey.FAMILIES if name not in OF_ALL_SIZES]


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_FEW_SIZES)
def test_a_slice_of_the_costly_families_and_their_judges(name):
    judge, kind = survey.FAMILIES[name][0].judge, survey.kinds_of(name)[-1]
    answered = [one for one in survey.answers(name, kind, range(30)) if not one[0].flagged]
    right = [(found, problem) for found, problem in answered if judge(found, *problem)]
    assert len(right) == len(answered) >= 10

    # A few stay right, such as an exact fit, or an answer whose SD is infinite or under an ulp.
    for change in lambda a: {"mean": a.mean + a.scale}, lambda a: {"scale": a.scale / 2}:
        spoiled = ((vars(found) | change(found), problem) for found, problem in right[:6])
        assert sum(judge(SimpleNamespace(**values), *problem) for values, problem in spoiled) <= 2


@pytest.mark.parametrize("name", OF_ALL_SIZES)
def test_a_slice_of_the_survey(name):
    i = list(survey.FAMILIES).index(name)
    kind = (2, 5, 20)[i % 3], ("float32", "float64")[i % 2], ("known", "unknown")[i // 2 % 2]
    found = survey.verdicts(name, kind, range(60))
    assert "wrong" not in found
    # A flag needs a cause: the problem has no answer, or defeats QR too.
    solved, allowed = awkward.survey(kind, 60, [])[0]["Householder QR"] == "right", 2
    if name.startswith("learn"):  # these make problems of their own, which all have an answer
        solved[:], allowed = True, 0
    if name == "from_precision":  # it also refuses a rank that is unclear in the given units
        problems = (survey.prepared(name, kind, seed) for seed in range(60))
        solved &= [fits.truth_with_matrix(name, *problem) is not None for problem in problems]
        allowed = 6
    assert solved.sum() > 35 and (found[solved] == "flagged").sum() <= allowed


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("name", "kind", "seed", "verdict"),
    [
        ("from_cov", (3, "float32", "known"), 3032572, "right"),  # exactly singular
        ("from_precision", (2, "float64", "known"), 5025057, "flagged"),  # 1e12 SDs off its prior
        ("drift", (20, "float64", "unknown"), 24, "flagged"),  # a step of 1e20 SDs
    ],
)
def test_the_hardest_problems_of_the_survey(name, kind, seed, verdict):
    assert list(survey.verdicts(name, kind, [seed])) == [verdict]


@pytest.mark.parametrize("seed", range(1, 6))
def test_the_two_oracles_agree(seed):
    X, y, weights, mean, scale, sigma, dof = problem = awkward.problem(
        seed, 3, "float64", "unknown"
    )
    with mpmath.workdps(200):
        expected = exact.fit(X, y, mean, scale, sigma, dof, weights)
    found = awkward.truth(*problem)
    assert_allclose(float(found.log_evidence), float(expected.log_evidence), 1e-12)
    assert_allclose(found.mean, expected.mean.astype(float), 1e-12)
    assert_allclose(found.scale**2, expected.scale_matrix.diagonal().astype(float), 1e-12)
