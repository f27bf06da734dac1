"""The steps whose means a loop has, and may yet apply or drop."""

from __future__ import annotations

import weakref
from typing import Protocol

from .work import Work


class Judge(Protocol):
    """The client's part, which finds out what has become of a step."""

    def conclude(self) -> None: ...

    def awaits_update(self) -> bool:
        """Whether the loop still has the means, and has not moved the weights by them yet."""


class Undecided(dict[Work, "weakref.ref[Judge]"]):
    """It keeps no model alive, and the step of one that is gone counts."""

    def add(self, work: Work, judge: Judge) -> None:
        self[work] = weakref.ref(judge)

    def conclude(self, patient: bool = False) -> None:
        """End them all or, if `patient`, all but those that await their update."""
        for work, reference in list(self.items()):
            if (judge := reference()) is None:
                del self[work]
                work.commit()
            elif work.ended or not (patient and judge.awaits_update()):
                judge.conclude()
