"""The sequences that wait for a row and pages."""

import heapq

from jkv.scheduling.sequence import Sequence


class WaitingQueue:
    """Best rank first. A removed sequence stays in the heap until it reaches the top."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[int, int, int], Sequence]] = []
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._members)

    def add(self, seq: Sequence) -> None:
        self._members.add(seq)
        heapq.heappush(self._heap, (seq.rank, seq))

    def first(self) -> Sequence:
        return self._heap[0][1]

    def remove(self, seq: Sequence) -> None:
        self._members.discard(seq)
        while self._heap and self._heap[0][1] not in self._members:
            heapq.heappop(self._heap)
