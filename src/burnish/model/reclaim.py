"""Lets a sampler use the memory that training needs later, and lets training ask for it back."""

import threading
from typing import Protocol
from weakref import WeakSet


class Borrower(Protocol):
    def give_back(self) -> None:
        """Free whatever would be in the way of a training step."""


class _Borrowers(threading.local):
    """By thread, since only the thread that runs a borrower knows that it is not in the middle of a pass."""

    def __init__(self) -> None:
        self.all = WeakSet[Borrower]()


_borrowers = _Borrowers()


def borrow_memory(borrower: Borrower) -> None:
    _borrowers.all.add(borrower)


def reclaim_memory(*, besides: Borrower | None = None) -> None:
    for borrower in list(_borrowers.all):
        if borrower is not besides:
            borrower.give_back()
