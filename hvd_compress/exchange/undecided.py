"""The steps whose means a loop has, and may yet apply or drop."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from .work import Work


class Undecided(dict[Work, "weakref.WeakMethod[Callable[[], None]]"]):
    """Each comes with its client's method that finds out, and keeps no model alive by that."""

    def add(self, work: Work, conclude: Callable[[], None]) -> None:
        self[work] = weakref.WeakMethod(conclude)

    def conclude(self) -> None:
        """End them all, before the state is read. The step of a model that is gone counts."""
        while self:
            work, method = self.popitem()
            (method() or work.commit)()
