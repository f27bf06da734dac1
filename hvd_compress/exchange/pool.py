"""The exchanges of a client whose tensors may change from one call to the next."""

from __future__ import annotations

from collections.abc import Hashable

from ..transport.group import Group
from .consensus import Answer, check_in_sync
from .exchange import Exchange

_MOST_SHARING_A_TENSOR = 8


class ExchangePool(dict[Hashable, Exchange]):
    """By a label of the client's own, with those that were used last at the end."""

    def find(self, label: Hashable, group: Group) -> Exchange | None:
        """On all ranks: the exchange if all have asked for the same one, and else None on all."""
        exchange = self.get(label)
        if exchange is not None:
            self[label] = self.pop(label)
        answer = exchange.answer() if exchange and exchange.usable else Answer()
        return exchange if check_in_sync(group, answer) else None

    def add(self, label: Hashable, exchange: Exchange) -> Exchange:
        self[label] = exchange
        for other in list(self):
            if not self[other].keys.keys() <= exchange.runtime.store.declared.keys():
                del self[other]  # Some of its weights were freed.
        sharing = [other for other in self if self[other].keys.keys() & exchange.keys.keys()]
        for other in sharing[:-_MOST_SHARING_A_TENSOR]:
            del self[other]
        return exchange
