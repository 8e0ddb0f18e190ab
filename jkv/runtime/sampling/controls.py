"""The sampling options of the sequence in each row, kept on the host so that a step only gathers them."""

import hashlib
import secrets

import numpy as np

from jkv.params import MAX_BEAM_CANDIDATES
from jkv.runtime.buckets import neutral_controls
from jkv.runtime.commands import Controls
from jkv.scheduling.sequence import Sequence
from pallas_kernels.verification.reference import GREEDY, SEEDED, UNSEEDED

_GREEDY_BELOW = 1e-5  # any colder, and float32 logits would drown the noise anyway


class RowControls:
    def __init__(self, rows: int, vocab: int) -> None:
        self._controls = neutral_controls(rows + 1)  # the last row is for padding
        self._vocab = vocab

    def gather(self, rows: np.ndarray) -> Controls:
        return Controls(*(column[rows] for column in self._controls))

    def set(self, row: int, seq: Sequence) -> None:
        request = seq.parent.request
        params, beams = request.params, request.params.beam_width > 1
        greedy = params.temperature < _GREEDY_BELOW or beams
        seed = secrets.randbits(64) if params.seed is None else params.seed
        controls = Controls(
            mode=GREEDY if greedy else UNSEEDED if params.seed is None else SEEDED,
            key=np.frombuffer(hashlib.blake2b(f"{seed} {seq.index}".encode(), digest_size=8).digest(), "<u4"),
            prompt_len=len(request.prompt),
            temperature=1 if greedy else min(params.temperature, 1e30),
            top_k=0 if greedy or params.top_k >= self._vocab else params.top_k,
            top_p=1 if greedy else params.top_p,
            min_p=0 if greedy else params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            biased=bool(params.logit_bias),
            logprobs=MAX_BEAM_CANDIDATES if beams else -1 if params.logprobs is None else params.logprobs,
        )
        for column, value in zip(self._controls, controls, strict=True):
            column[row] = value
