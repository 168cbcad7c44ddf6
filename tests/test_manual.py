"""A reader can find every public name, option and attribute in the code that the manual quotes."""

import inspect
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [page for page in DOCS.glob("*.md") if page.stem not in ("architecture", "benchmarks")]
# What is private, and what JAX, scikit-learn and NumPyro ask of a class.
NOT_FOR_USERS = re.compile(r"_.*|(py)?tree_.*|set_.*_request|support|validate_args")


def words(name, value):
    if name != "__init__" and NOT_FOR_USERS.fullmatch(name):
        return
    yield name
    if inspect.isclass(value):
        yield from inspect.get_annotations(value)
        for member in vars(value).items():
            yield from words(*member)
    elif inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        yield from (p.name for p in parameters if p.default is not p.empty)


@pytest.mark.parametrize("suffix", ["", ".features", ".plot", ".sklearn", ".flax", ".numpyro"])
def test_the_manual_names_all_that_is_public(suffix):
    module = pytest.importorskip(f"jaxblr{suffix}", exc_type=ImportError)
    public = {word for name in module.__all__ for word in words(name, getattr(module, name))}
    text = "\n".join(page.read_text() for page in PAGES)
    quoted = " ".join(code for _, code in re.findall(r"(`+)(.*?)\1", text, re.DOTALL))
    missing = public - set(re.findall(r"\w+", quoted))
    assert not [word for word in missing if not NOT_FOR_USERS.fullmatch(word)]
