"""The TPU verification kernel in the interpreter, with race detection."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.verification import reference
from pallas_kernels.verification.tpu import verify
from tests.kernel_cases import check_verify, verification_case
from tests.pallas_kernels.tpu_tools import assert_no_race

small_blocks = functools.partial(verify, interpret=True, block=128)


def case(seed):
    return verification_case(seed, 13, 3, 300, one_hot=False)


def assert_equals_reference(target, drafts):
    got = jax.jit(small_blocks)(target, drafts)
    np.testing.assert_array_equal(got, jax.jit(reference.verify)(target, drafts))
    return got


@pytest.mark.parametrize("seed", range(4))
def test_equals_the_oracle(seed):
    check_verify(small_blocks, *case(seed))
    assert_no_race()


def test_one_hot_drafts_over_a_real_vocabulary():
    kernel = functools.partial(verify, interpret=True)
    for seed in range(2):
        check_verify(kernel, *verification_case(seed, 7, 1, 50_257, one_hot=True))


def test_a_batch_with_no_unseeded_row():
    target, drafts = case(4)
    check_verify(small_blocks, target, drafts._replace(mode=drafts.mode % 2))


def test_ties_go_to_the_lowest_id_within_and_across_blocks():
    target, drafts = case(5)
    target[..., [140, 200, 290]] = 100
    _, token = assert_equals_reference(target, drafts._replace(mode=0 * drafts.mode))
    assert set(token.tolist()) == {140}


def test_a_rejection_that_leaves_no_residual_draws_from_the_target():
    target, drafts = case(6)
    target[...] = np.where(np.arange(300) % 75 == 9, 0, -np.inf)  # quarters, which do not round
    unseeded = np.full_like(drafts.mode, reference.UNSEEDED)
    drafts = drafts._replace(logits=target[:, :-1], coins=drafts.coins + 2, mode=unseeded)
    accepted, _ = assert_equals_reference(target, drafts)
    assert not accepted.any()


def test_a_row_of_nan_gives_a_legal_token_and_harms_no_other():
    target, drafts = case(7)
    want = np.array(jax.jit(small_blocks)(target, drafts))
    target[2] = np.nan
    got = np.array(jax.jit(small_blocks)(target, drafts))
    np.testing.assert_array_equal(np.delete(got, 2, 1), np.delete(want, 2, 1))
    assert 0 <= got[1, 2] < 300
