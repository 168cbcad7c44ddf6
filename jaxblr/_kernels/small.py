"""The algebra of `dense` without LAPACK, whose calls cost more than a few features' arithmetic."""

from functools import partial

from . import choice, dense

xp, pack, unpack, log_det = dense.xp, dense.pack, dense.unpack, dense.log_det
solve = choice.solve
variances = partial(dense.variances, solve=solve)
