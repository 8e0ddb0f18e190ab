"""A device that computes nothing and takes a set time for each forward pass, to measure the host against."""

import time
from typing import Any
from unittest import mock

import jax
import numpy as np

from jkv.params import MAX_BEAM_CANDIDATES
from jkv.runtime import commands as c
from jkv.runtime.defaults import most_drafts
from jkv.runtime.program import pack
from scripts.experiments import Stepper


class _Later:
    """An array that the host must wait for."""

    def __init__(self, value: np.ndarray, ready: float) -> None:
        self._value, self._ready = value, ready

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        if (wait := self._ready - time.perf_counter()) > 0:
            time.sleep(wait)
        return self._value


class StandInDevice:
    """Like a real one, it runs commands in order, and idles whenever the next has not been sent.

    Every sequence writes `script`. Half of the n-gram searches find drafts, of which half are accepted.
    """

    compiles = 0

    def __init__(self, programs: Any, *_: Any) -> None:
        self.programs = programs
        self.step_seconds, self.script = 0.0, np.array([1000])
        self.free_at, self.steps, self.sequences = 0.0, 0, 0
        self._rng = np.random.default_rng(0)

    def run(self, role: str, command: c.Command) -> Any:
        pack(jax.tree.leaves(command))
        self.free_at = max(self.free_at, time.perf_counter())
        match command:
            case c.Forward():
                self.free_at += self.step_seconds
                self.steps, self.sequences = self.steps + 1, self.sequences + int(command.count)
                return c.Forwarded(_Later(np.ones(len(command.tokens), bool), self.free_at), None)
            case c.Sample():
                return self._sample(command)
            case c.FindNgrams():
                match = self._rng.integers(0, 2, len(command.row)) * c.LONGEST_MATCH
                most = np.minimum(command.slots, command.lengths[match])
                count = (command.room - np.cumsum(most) + most).clip(0, most)
                drafts = np.full((len(match), most_drafts(self.programs[role].setup.options)), 1000)
                return _Later(np.column_stack([match, count, drafts]), self.free_at)

    def _sample(self, batch: c.Sample) -> c.Sampled:
        accepted = self._rng.binomial(batch.draft_count, 0.5)
        tokens = self.script[(batch.position + accepted - batch.controls.prompt_len) % len(self.script)]
        shape = len(tokens) * (batch.drafts.shape[1] + 1), MAX_BEAM_CANDIDATES
        ids = np.broadcast_to(1000 + np.arange(shape[1]), shape)
        top = np.broadcast_to(-np.sort(self._rng.exponential(3, shape[1])), shape)
        return c.Sampled(
            _Later(np.column_stack([accepted, tokens]), self.free_at), c.Logprobs(top[:, 0], ids, top)
        )


def stand_in(model: str, **options: Any) -> tuple[Stepper, StandInDevice]:
    """An engine of an accelerator's usual size, with its device."""
    with mock.patch("jkv.engine.startup.Device", StandInDevice):
        stepper = Stepper(model, warm=False, max_num_seqs=256, max_num_batched_tokens=2048, **options)
    return stepper, stepper.engine._device
