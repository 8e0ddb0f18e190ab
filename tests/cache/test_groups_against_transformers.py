import numpy as np
import pytest

from tests.engine.small import greedy, prompts, small_llm
from tests.models import oracle

pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("one_bucket")]


@pytest.mark.parametrize("case", ["gemma2", "gemma3"])
def test_mixed_windows_match_far_past_the_window_cold_and_from_every_tier(tmp_path, case):
    folder, (prompt, other) = oracle.write_checkpoint(tmp_path / "model", case), prompts(100, 100)
    model, options = oracle.load(folder), {"num_pages": 7, "disk_cache_dir": tmp_path / "pages"}

    def ask(llm, tier):
        before = llm.stats()
        [result] = llm.generate([prompt], greedy(24, logprobs=0, ignore_eos=True))
        [output] = result.outputs
        theirs = oracle.logprobs(model, prompt + output.token_ids)[99:-1]
        assert output.token_ids == theirs[:, :262].argmax(1).tolist()
        np.testing.assert_allclose(output.logprobs, theirs[np.arange(24), output.token_ids], atol=1e-3)
        assert result.cached_tokens == (96 if tier else 0)
        assert not tier or llm.stats()[f"cached_tokens_{tier}"] > before[f"cached_tokens_{tier}"]

    with small_llm(folder, host_cache_bytes=10**7, **options) as llm:
        ask(llm, None)
        ask(llm, "device")
        llm.generate([other], greedy(24))
        ask(llm, "host")
    with small_llm(folder, **options) as llm:
        ask(llm, "disk")
