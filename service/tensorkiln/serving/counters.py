"""Counts requests in memory that all API processes share, so that any of them can report on all.

Each process writes only to its own board, and needs no lock. The supervisor holds the boards, so
the counts outlive a restart of an API process.
"""

import ctypes
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import fsum
from multiprocessing.sharedctypes import RawArray
from time import time
from typing import TypeAlias
from weakref import WeakValueDictionary

Key: TypeAlias = tuple[str, int]
Board: TypeAlias = "ctypes.Array[ctypes.c_char]"

OUTCOMES = ("success", "invalid", "overloaded", "deadline_exceeded", "cancelled", "error")
LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

# Where each figure is among a version's cells. The outcomes come first, and times are in seconds.
(
    SUCCESS_TIME,
    FAILURE_TIME,
    DECODE_TIME,
    QUEUE_TIME,
    RUN_TIME,
    ENCODE_TIME,
    ROWS,
    BATCH_ROWS,
    PENDING,
    PENDING_BYTES,
    LAST_ANSWER,
    _LATENCY,
) = range(len(OUTCOMES), len(OUTCOMES) + 12)
_BATCH = _LATENCY + len(LATENCY_BOUNDS) + 1
_CELLS = _BATCH + len(BATCH_BOUNDS) + 1
LATENCIES, BATCHES = slice(_LATENCY, _BATCH), slice(_BATCH, _CELLS)

_SLOTS = 4096
_LABEL_BYTES = 152
_SLOT_BYTES = _LABEL_BYTES + 8 * _CELLS


@dataclass(frozen=True)
class Boards:
    every: Sequence[Board]
    own: Board


def boards(processes: int) -> list[Boards]:
    """One for each API process, to be handed to it as it is spawned."""
    every = [RawArray(ctypes.c_char, (_SLOTS + 1) * _SLOT_BYTES) for _ in range(processes)]
    return [Boards(every, own) for own in every]


class Tally:
    """One version's counters in one process."""

    __slots__ = ("__weakref__", "cells")

    def __init__(self, slot: memoryview) -> None:
        self.cells = _cells(slot)

    def served(
        self,
        count: int,
        rows: int,
        came: float,
        queued: float,
        ran: float,
        ended: float,
        now: float,
    ) -> None:
        """Requests that went through the four phases between these moments."""
        cells = self.cells
        cells[0] += count
        cells[ROWS] += rows
        cells[SUCCESS_TIME] += (now - came) * count
        cells[DECODE_TIME] += (queued - came) * count
        cells[QUEUE_TIME] += (ran - queued) * count
        cells[RUN_TIME] += (ended - ran) * count
        cells[ENCODE_TIME] += (now - ended) * count
        cells[_LATENCY + bisect_left(LATENCY_BOUNDS, now - came)] += count

    def batch(self, rows: int) -> None:
        cells = self.cells
        cells[BATCH_ROWS] += rows
        cells[_BATCH + bisect_left(BATCH_BOUNDS, rows)] += 1
        cells[LAST_ANSWER] = time()

    def failed(self, outcome: str, seconds: float) -> None:
        self.cells[OUTCOMES.index(outcome)] += 1
        self.cells[FAILURE_TIME] += seconds


class Counters:
    def __init__(self, boards: Boards) -> None:
        self._boards = boards
        self._own = memoryview(boards.own).cast("B")
        self._slots = dict(_labelled(boards.own))
        self._tallies: WeakValueDictionary[int, Tally] = WeakValueDictionary()
        # The requests of the process that had this board before went with it.
        for index in self._slots.values():
            cells = _cells(_slot(self._own, index))
            cells[PENDING] = cells[PENDING_BYTES] = 0

    def tally(self, key: Key) -> Tally:
        index = self._slots.get(key)
        if index is None and (index := self._claim(key)) is None:
            return Tally(memoryview(bytearray(_SLOT_BYTES)))
        return self._tallies.setdefault(index, Tally(_slot(self._own, index)))

    def forget(self, name: str, number: int | None) -> None:
        """Drop the counts of a deleted version, or of a deleted model."""
        for key in [key for key in self._slots if key[0] == name and number in (None, key[1])]:
            _slot(self._own, self._slots.pop(key))[0] = 0

    def publish(self, *figures: float) -> None:
        """Put up figures of the whole process. They go in a slot after those of the versions."""
        _cells(_slot(self._own, _SLOTS))[: len(figures)] = array("d", figures)

    def published(self) -> list[list[float]]:
        slots = (_slot(memoryview(board).cast("B"), _SLOTS) for board in self._boards.every)
        return [list(_cells(slot)) for slot in slots]

    def totals(self) -> dict[Key, list[float]]:
        """The cells of each version, over all processes."""
        found: dict[Key, list[list[float]]] = {}
        for board in self._boards.every:
            memory = memoryview(board).cast("B")
            for key, index in _labelled(board):
                found.setdefault(key, []).append(list(_cells(_slot(memory, index))))
        totals = {key: [*map(fsum, zip(*found[key], strict=True))] for key in sorted(found)}
        for key, cells in totals.items():
            cells[LAST_ANSWER] = max(each[LAST_ANSWER] for each in found[key])
        return totals

    def _claim(self, key: Key) -> int | None:
        """A slot that nothing writes to: a blank one, or else the longest held."""
        labels = bytes(self._own[::_SLOT_BYTES])[:_SLOTS]
        index = labels.find(0)
        while index in self._tallies:
            index = labels.find(0, index + 1)
        if index < 0:
            idle = next((old for old, at in self._slots.items() if at not in self._tallies), None)
            if idle is None:
                return None
            index = self._slots.pop(idle)
        label = f"{key[0]}/{key[1]}".encode()
        slot = _slot(self._own, index)
        # The first byte goes last, since it tells readers that the rest is there.
        slot[:] = b"\0" + label[1:].ljust(_SLOT_BYTES - 1, b"\0")
        slot[0] = label[0]
        self._slots[key] = index
        return index


def _slot(board: memoryview, index: int) -> memoryview:
    return board[index * _SLOT_BYTES : (index + 1) * _SLOT_BYTES]


def _cells(slot: memoryview) -> "memoryview[float]":
    return slot[_LABEL_BYTES:].cast("d")


def _labelled(board: Board) -> Iterator[tuple[Key, int]]:
    memory = memoryview(board).cast("B")
    for index in range(len(bytes(memory[::_SLOT_BYTES]).rstrip(b"\0"))):
        label = bytes(_slot(memory, index)[:_LABEL_BYTES]).partition(b"\0")[0]
        name, _, number = label.decode().partition("/")
        if number.isdigit():
            yield (name, int(number)), index
