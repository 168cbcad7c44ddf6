"""Where new rows lie among the fitted ones, and what that tells of their noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..._learning.noise import serial
from .data import KeptRows

Each = Float[np.ndarray, " M"]
Ids = Int[np.ndarray, " M"]


class Places(NamedTuple):
    """Each row has a fitted neighbour on each side. A gap is infinite if it has none there."""

    before: Ids
    after: Ids
    since: Each  # in typical gaps
    until: Each
    times: Each
    stretch: Ids  # the same for rows of one series that have the same neighbours

    def taken(self, rows: np.ndarray | slice) -> "Places":
        return Places._make(a[rows] for a in self)


def apart(count: int) -> Places:
    """Of rows whose noises are independent."""
    none, far = np.zeros(count, int), np.full(count, np.inf)
    return Places(none, none, far, far, np.zeros(count), np.arange(count))


def placed(fitted: KeptRows, series: Ids, times: Each, typical: float, left_out: bool) -> Places:
    """A row at a fitted time stands for a new run of its series, and so has no neighbours.

    With `left_out`, it is that fitted row, and has those on each side of it.
    """
    # NumPy sorts complex numbers by their real part, and then by the other.
    known, wanted, n = fitted.series + 1j * fitted.times, series + 1j * times, len(fitted.y)
    before, after = np.searchsorted(known, wanted) - 1, np.searchsorted(known, wanted, "right")
    again = (after - before > 1) & (not left_out)
    stretch = np.where(again, -1, after) + (n + 2) * series
    gaps = []
    for rows in before, after:
        beside = (rows >= 0) & (rows < n) & (fitted.series[rows % n] == series) & ~again
        gaps.append(np.where(beside, abs(times - fitted.times[rows % n]) / typical, np.inf))
    return Places(before % n, after % n, gaps[0], gaps[1], times / typical, stretch)


class Chains:
    """The rows of each total and stretch in order of time, each given the one before it."""

    def __init__(self, places: Places, total: Ids) -> None:
        self.order = np.lexsort([places.times, places.stretch, total])
        own, self.total = places.taken(self.order), total[self.order]
        self.follows = np.append(False, (np.diff(own.stretch) == 0) & (np.diff(self.total) == 0))
        self.since = np.where(self.follows, np.diff(own.times, prepend=0), own.since)
        self.until = own.until

    def links(self, phi: float) -> tuple[Each, Each, Each]:
        """What each noise carries on from the one before, the SD of the rest, and its shocks."""
        carried, _, left = serial.bridge(phi, self.since, self.until)
        shocks = serial.shocks(phi, np.minimum(self.since, self.until))
        return np.where(self.follows, carried, 0), np.sqrt(left), shocks

    def sums(self, phi: float, sds: Each) -> tuple[Each, Each]:
        """The variance of each total's noise, and the sum of its shocks' squared variances."""
        carried, fresh, shocks = self.links(phi)
        own, unbounded = sds[self.order], np.isinf(sds[self.order])
        effects = serial.accumulated(carried, np.where(unbounded, 0, own), backward=True)
        variances = np.where(unbounded, np.inf, fresh * effects) ** 2
        return np.bincount(self.total, variances), np.bincount(self.total, variances**2 / shocks)

    def drawn(
        self, phi: float, sds: Each, standard: Callable[[Each], Float[np.ndarray, "S M"]]
    ) -> Float[np.ndarray, "S M"]:
        """`standard` draws sums of so many shocks, whose squared scales add up to 1."""
        carried, fresh, shocks = self.links(phi)
        noises = serial.accumulated(carried, (fresh * standard(shocks)).T).T
        return sds * noises[:, np.argsort(self.order)]
