"""Every kind of result that can be stored."""

from . import results
from .rolling_results import ROLLING_FIT, ROLLING_TABLE_FIT
from .table_results import TABLE_FIT

PYTREES = [*results.PYTREES, ROLLING_FIT]
TABLE_FITS = [TABLE_FIT, ROLLING_TABLE_FIT]
