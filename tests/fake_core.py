"""A deterministic stand-in for the engine, without JAX.

    folder = write_tokenizer(tmp_path)
    llm = jkv.LLM(ThreadBackend(FakeCore(folder)))

Sample s replies with letters that depend on the prompt, the seed and s, for as long as it may. A prompt that
holds "say:TEXT;" gets TEXT and then EOS. One that holds "<fail>" gets a GenerationError after two tokens, and
one that holds "<die>" kills the engine.
"""

import json
import re
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from jkv.errors import GenerationError, Overloaded
from jkv.messages import EngineInfo, Event, PromptReport
from jkv.options import EngineOptions
from jkv.text.tokenizer import Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 258


def added_token(index, content):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": content, "special": True, **flags}


def write_tokenizer(folder, *, chat_template=CHATML):
    """A byte-level tokenizer in which token b is byte b, followed by SPECIALS."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    others = iter(range(256, 512))
    chars = [chr(b if 32 < b < 127 or (b > 160 and b != 173) else next(others)) for b in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    pipeline = {
        "version": "1.0",
        "added_tokens": [added_token(256 + i, text) for i, text in enumerate(SPECIALS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {char: b for b, char in enumerate(chars)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    settings = {"eos_token": SPECIALS[2], "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def logprob(token):
    return -(token % 7 + 1) / 8


@dataclass
class _Sample:
    script: list | None
    key: int
    made: int = 0


class FakeCore:
    """Each step takes `delay` seconds and gives every running sample `burst` tokens."""

    def __init__(self, folder, *, delay=0.0, burst=1, max_model_len=4096, **options):
        self.tokenizer = Tokenizer(folder)
        self.delay, self.burst = delay, burst
        defaults = {"max_num_seqs": 256, "max_num_batched_tokens": 512, "num_pages": 1024}
        self.info = EngineInfo(
            model="fake",
            folder=str(folder),
            vocab_size=self.tokenizer.vocab_size,
            eos_token_ids=self.tokenizer.eos_token_ids,
            max_model_len=max_model_len,
            max_beam_width=8,
            device="fake",
            kernels={"attention": "fake"},
            options=EngineOptions(**defaults | options, max_model_len=max_model_len),
            fingerprint="fake",
        )
        self.letters = [self.tokenizer.encode_continuation(char)[0] for char in "abcdefghijklmnopqrstuvwxyz"]
        self.requests = {}  # id -> request, its text, its live samples
        self.reported, self.seen, self.pins = set(), set(), {}
        self.last_request = None
        self.added = self.aborts = self.steps = 0
        self.closed = False

    def add(self, request):
        assert request.id not in self.requests
        text = self.tokenizer.decode(request.prompt)
        said = re.findall(r"say:(.*?);", text, re.DOTALL)
        script = [*self.tokenizer.encode_continuation(said[-1]), self.info.eos_token_ids[0]] if said else None
        keys = (
            zlib.crc32(f"{request.params.seed} {index} {text}".encode())
            for index in range(max(request.params.n, request.params.beam_width))
        )
        self.requests[request.id] = request, text, {i: _Sample(script, key) for i, key in enumerate(keys)}
        self.last_request = request
        self.added += 1

    def abort(self, request_id, sample=None):
        if request_id in self.requests:
            self.aborts += 1
            self._end(request_id, sample)

    def has_work(self):
        return bool(self.requests)

    def step(self):
        if self.delay:
            time.sleep(self.delay)
        self.steps += 1
        queue = sorted(self.requests.values(), key=lambda entry: entry[0].priority)
        return [event for entry in queue[: self.info.options.max_num_seqs] for event in self._advance(*entry)]

    def pin(self, request, seconds):
        if len(request.prompt) > self.info.max_model_len // 2:
            raise Overloaded("pins would take too much of the pool")
        self.pins[request.id] = time.monotonic() + seconds
        self.add(request)

    def unpin(self, request_id):
        return self.pins.pop(request_id, 0) > time.monotonic()

    def warm_up(self):
        pass

    def stats(self):
        limit = self.info.options.max_num_seqs
        return {
            "pages_total": self.info.options.num_pages,
            "pages_in_use": sum(len(samples) for _, _, samples in self.requests.values()),
            "running": min(len(self.requests), limit),
            "waiting": max(len(self.requests) - limit, 0),
            "preemptions": 0,
            "compiles": 0,
            "steps": self.steps,
            "aborts": self.aborts,
            "pins": len(self.pins),
        }

    def close(self):
        self.closed = True

    def _end(self, request_id, sample):
        samples = self.requests[request_id][2]
        samples.pop(sample, None)
        if sample is None or not samples:
            del self.requests[request_id]
            self.reported.discard(request_id)

    def _advance(self, request, text, samples):
        if "<die>" in text:
            raise RuntimeError("the device is gone")
        for index, sample in list(samples.items()):
            if "<fail>" in text and sample.made >= 2:
                self._end(request.id, None)
                yield Event(request.id, index, [], error=GenerationError("the logits are not finite"))
                return
            tokens, reason = [], None if request.max_tokens else "length"
            while not reason and len(tokens) < self.burst:
                scripted = sample.script and sample.made < len(sample.script)
                letter = self.letters[(sample.key >> sample.made % 16) * (sample.made + 1) % 26]
                tokens.append(sample.script[sample.made] if scripted else letter)
                sample.made += 1
                if tokens[-1] in request.stop_token_ids and sample.made > request.params.min_tokens:
                    reason = "stop"
                elif sample.made == request.max_tokens:
                    reason = "length"
            report = None if request.id in self.reported else self._report(request)
            if reason:
                self._end(request.id, index)
            yield Event(
                request.id, index, tokens, reason, *self._logprobs(tokens, request.params.logprobs), report
            )

    def _report(self, request):
        self.reported.add(request.id)
        size = self.info.options.page_size
        key = request.salt, *request.prompt[:size]
        cached = size if key in self.seen and len(request.prompt) > size else 0
        if len(self.seen) < 1024:
            self.seen.add(key)
        scores = self._logprobs(request.prompt[1:], request.params.prompt_logprobs)
        return PromptReport(cached, *(None if each is None else [None, *each] for each in scores))

    def _logprobs(self, tokens, count):
        if count is None:
            return None, None
        top = [{(t + k) % self.info.vocab_size: logprob(t) - k for k in range(count)} for t in tokens]
        return [logprob(t) for t in tokens], top if count else None
