import functools

import jax
import numpy as np
import pytest

from pallas_kernels.verification import gpu
from pallas_kernels.verification.reference import GREEDY, UNSEEDED
from tests import hopper
from tests.kernel_cases import check_verify, verification_case

verify = functools.partial(gpu.verify, interpret=hopper.INTERPRET)


@hopper.runs
@pytest.mark.parametrize(("vocab", "one_hot"), [(9001, False), (37, True)])
def test_equals_the_textbook_loop(vocab, one_hot):
    for seed in range(1 if hopper.INTERPRET else 20):
        check_verify(verify, *verification_case(seed, 6, 2, vocab, one_hot=one_hot))


@hopper.runs
def test_ties_flat_rows_and_an_empty_residual():
    target, drafts = verification_case(0, 6, 2, 9001, one_hot=False)
    target[:] = drafts.logits[:] = 0
    drafts.count[:], drafts.tokens[:] = 1, 5
    drafts.mode[:3], drafts.mode[3:] = GREEDY, UNSEEDED
    for seq, tied in enumerate([[8990, 1030, 2054], [9000, 8000], [7977, 8999]]):
        target[seq, 0, tied] = 1
    # The last block overlaps the one before; counting those tokens twice would tip these two tests.
    target[3:5, 0, 7977:8192] = 3
    ratio = 9001 / np.exp(target[3, 0]).sum()
    drafts.coins[3:, 0] = ratio * 0.99, ratio * 1.01, 1
    accepted, token = jax.jit(verify)(target, drafts)
    assert list(accepted[:3]) == [0, 0, 0] and list(token[:3]) == [1030, 8000, 7977]
    assert list(accepted[3:]) == [1, 0, 0] and 7977 <= token[4] < 8192

    drafts.count[5] = 0  # with no residual, the draw is the target's own
    assert token[5] == jax.jit(verify)(target, drafts)[1][5]


@hopper.interprets
def test_reads_each_live_row_once_and_one_row_again_for_a_draw(monkeypatch):
    events = hopper.watch(monkeypatch)
    target, drafts = verification_case(1, 3, 2, 20001, one_hot=True)
    drafts.count[:] = np.minimum(drafts.count, [0, 1, 2])
    check_verify(functools.partial(gpu.verify, interpret=True), target, drafts)
    # An unseeded sequence leaves out its bonus row at first, so every mode reads count + 1 rows.
    live = (drafts.count + 1).sum() * target[0, 0].nbytes
    assert live <= sum(e.bytes for e in events if e.array == target.shape) <= 1.1 * live


@pytest.mark.compile
@pytest.mark.parametrize(("vocab", "one_hot"), [(50257, True), (128256, False)])
def test_compiles_for_h100_without_spills_or_probability_arrays(monkeypatch, capfd, vocab, one_hot):
    case = verification_case(0, 8, 4, 9001, one_hot=one_hot)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([vocab if n == 9001 else n for n in x.shape], x.dtype), case
    )
    compiled = hopper.compile_for_h100(monkeypatch, capfd, gpu.verify, *shapes, kernel="jkv_verify")
    assert compiled.memory_analysis().temp_size_in_bytes < vocab * 4
