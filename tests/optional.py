"""Polars, which a machine with a GPU may lack. Only the cases that need it are then left out."""

try:
    import polars as pl
except ModuleNotFoundError:
    pl = None


def with_polars(make, otherwise=()):
    """The cases that `make` builds, if Polars is installed."""
    return make() if pl else otherwise
