import jax
import numpy as np

from jkv.models.rope import Rope, base_frequencies
from tests import tiny
from tests.engine.small import prompt_logprobs, prompts, small_llm


def test_exact_angles_equal_float64_at_any_allowed_position():
    rope = Rope(tuple(base_frequencies(64, 1e4).tolist()))
    positions = np.array([0, 1, 4097, 1_000_003, 2**24 - 1], np.int32)
    cos, sin = jax.jit(lambda at: rope.angles(at, exact=True))(positions)
    radians = positions[:, None, None] * np.array(rope.frequencies)
    np.testing.assert_allclose(cos + 1j * sin, np.exp(1j * radians), atol=2e-6)


def test_a_stream_with_sinks_scores_text_alike_however_far_in_it_is(one_bucket, tmp_path, monkeypatch):
    """Running 16 million tokens would take too long, so the angles after the sinks are moved there."""
    folder, [tokens], angles = tiny.write_model(tmp_path), prompts(90), Rope.angles
    scores = []
    for shift in (0, 2**24 - 100):

        def moved(self, at, *exact, shift=shift):
            return angles(self, at + shift * (at >= 2) * len(exact), *exact)

        monkeypatch.setattr(Rope, "angles", moved)
        with small_llm(folder, window=20, sink_tokens=2) as llm:
            scores.append(prompt_logprobs(llm, tokens))
    np.testing.assert_allclose(*scores, atol=1e-4)
