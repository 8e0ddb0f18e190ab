"""The public surface of release 0.1.0 may only grow."""

from pathlib import Path

import pytest

from tests.released import surface

HERE = Path(__file__).resolve().parent
MODEL, TEXT = HERE / "stored/models/llama", HERE / "stored/text.txt"
PARTS = {
    "python": surface.python_names,
    "commands": surface.commands,
    "reports": lambda: surface.reports(MODEL, TEXT),
    "server": lambda: surface.server(MODEL),
}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_was_released_is_gone_or_changed(part):
    released = set((HERE / "surface" / f"{part}.txt").read_text("utf-8").splitlines())
    assert not (breaks := surface.breaks(released, set(PARTS[part]()))), "\n".join(breaks)


@pytest.mark.parametrize(
    ("today", "allowed"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a=0, b=1: 0, True),
        (lambda a, b=2: 0, False),
        (lambda a, c=1: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_a_signature_may_change_only_so_that_every_old_call_works(today, allowed):
    released = set(surface.describe("f", lambda a, b=1: 0))
    assert allowed == (not surface.breaks(released, set(surface.describe("f", today))))
