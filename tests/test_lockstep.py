import time
from types import SimpleNamespace

import pytest

from scripts import lockstep


class Steps:
    """Stands for an engine whose steps each move a shared clock on."""

    def __init__(self, clock, steps, seconds):
        self.clock, self.left, self.seconds, self.starts = clock, steps, seconds, []
        self._device = SimpleNamespace(wait=lambda: None)

    def has_work(self):
        return self.left > 0

    def step(self):
        self.starts.append(time.perf_counter())
        self.clock.now += self.seconds
        self.clock.order.append(self)
        self.left -= 1


def test_engines_take_turns_and_each_sees_only_its_own_time(monkeypatch):
    clock = SimpleNamespace(now=100.0, order=[])
    monkeypatch.setattr(lockstep, "perf_counter", lambda: clock.now)
    slow, fast = Steps(clock, 3, 0.06), Steps(clock, 4, 0.04)
    sides = [lockstep.TimedEngine(slow), lockstep.TimedEngine(fast)]
    lockstep.finish(sides)
    assert clock.order == [slow, fast, fast, slow, fast, fast, slow]
    assert [side.seconds for side in sides] == pytest.approx([0.18, 0.16])
    assert slow.starts == pytest.approx([0, 0.06, 0.12])
