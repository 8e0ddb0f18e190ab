"""transformers in float32."""

import time

import torch
import transformers

from jkv.kernels.cpu.library import thread_count
from scripts.peers.rows import Row


class Transformers:
    def __init__(self, model: str) -> None:
        torch.set_num_threads(thread_count())
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.speed(Row("Warm-up", 0, context=16, steps=4))

    @torch.inference_mode()
    def speed(self, row: Row) -> float:
        prompt = torch.tensor(row.prompts(self._model.config.vocab_size)[:1])
        start = time.perf_counter()
        out = self._model(prompt, logits_to_keep=1)
        if row.kind == "prefill":
            return row.context / (time.perf_counter() - start)
        cache, tokens = out.past_key_values, out.logits.argmax(-1).repeat(row.sequences, 1)
        cache.batch_repeat_interleave(row.sequences)
        steps, start = max(row.steps // 6, 1), time.perf_counter()
        for _ in range(steps):
            tokens = self._model(tokens, past_key_values=cache).logits.argmax(-1)
        return row.sequences * steps / (time.perf_counter() - start)
