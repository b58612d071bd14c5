"""A cache bounded by both its entries and their sizes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Lru(Generic[V]):
    def __init__(self, entries: int, size: int) -> None:
        self._limits = (entries, size)
        self._items: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._size = 0

    def get(self, key: Hashable) -> V | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: Hashable, value: V, size: int) -> None:
        """Keep a value. The newest stays even if it is too large by itself."""
        _, before = self._items.pop(key, (None, 0))
        self._items[key] = (value, size)
        self._size += size - before
        entries, room = self._limits
        while len(self._items) > 1 and (len(self._items) > entries or self._size > room):
            self._size -= self._items.popitem(last=False)[1][1]
