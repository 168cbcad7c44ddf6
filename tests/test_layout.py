"""Imports point down through the layers, and never into JAX's private modules."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "jaxblr"
LAYERS = (
    "public",
    "_storage",
    "_tables",
    "_batch",
    "_learning",
    "_model",
    "_linalg",
    "_backend",
    "_base",
)


def depth(module):
    part = [*module.split("."), "public"][1]
    return LAYERS.index(part if part.startswith("_") else "public")


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    name = lambda path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    paths = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    own = [path for path in paths if LAYERS[depth(name(path))] == layer]
    assert own
    for path in own:
        for module in imports(path):
            assert not module.startswith("jax._src"), path
            if module.startswith("jaxblr."):
                assert depth(module) >= LAYERS.index(layer), f"{path} imports {module}"
