"""A deterministic stand-in for the engine, without JAX.

    folder = write_tokenizer(tmp_path)
    llm = jkv.LLM(ThreadBackend(FakeCore(folder)))

Sample s replies with letters that depend on the prompt, the seed and s, for as long as it may. A prompt that
holds "say:TEXT;" gets TEXT and then EOS. One that holds "<fail>" gets a GenerationError after two tokens, and
one that holds "<die>" kills the engine. tests/engine/test_core_contract.py holds the rest to the real engine.
"""

import itertools
import json
import re
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jkv.errors import GenerationError, InvalidRequest, Overloaded
from jkv.messages import EngineInfo, Event, PromptReport
from jkv.options import EngineOptions
from jkv.text.grammar import Grammars, Matcher, fill_masks
from jkv.text.tokenizer import Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 258
PINNED_SHARE = 0.25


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
    matcher: Matcher | None
    tokens: list = field(default_factory=list)


class FakeCore:
    """Each step takes `delay` seconds and gives every running sample `burst` tokens.

    Its stats also count `aborts` and `pins`, for tests that reach it through a server.
    """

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
            device="fake",
            kernels=dict.fromkeys(("attention", "linear", "verification", "sampling"), "fake"),
            options=EngineOptions(**defaults | options, max_model_len=max_model_len),
            fingerprint="fake",
        )
        self.letters = [self.tokenizer.encode_continuation(char)[0] for char in "abcdefghijklmnopqrstuvwxyz"]
        self.grammars = Grammars(self.tokenizer, self.info.vocab_size, self.info.eos_token_ids)
        self.requests = {}  # id -> request, its text, its live samples
        self.reported = set()
        self.cached = {}  # the keys of pages, oldest first
        self.pinning = {}  # id -> seconds, until the prompt is computed
        self.pins = {}  # id -> its expiry, the keys of its pages
        self.counts = Counter()
        self.last_request = None
        self.added = self.aborts = self.steps = 0
        self.closed = False

    def add(self, request):
        assert request.id not in self.requests
        text = self.tokenizer.decode(request.prompt)
        said = re.findall(r"say:(.*?);", text, re.DOTALL)
        script = [*self.tokenizer.encode_continuation(said[-1]), self.info.eos_token_ids[0]] if said else None
        samples = {
            index: _Sample(
                script,
                zlib.crc32(f"{request.params.seed} {index} {text}".encode()),
                request.grammar and self.grammars.compile(request.grammar),
            )
            for index in range(max(request.params.n, request.params.beam_width))
        }
        self.requests[request.id] = request, text, samples
        self.last_request = request
        self.added += 1

    def abort(self, request_id, sample=None):
        if sample is None:
            self.unpin(request_id)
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
        if len(self._page_keys(request.salt, request.prompt)) > self._most_pinned:
            raise InvalidRequest("this prefix takes more pages than pins may hold")
        self.add(request)
        self.pinning[request.id] = seconds

    def unpin(self, request_id):
        return self._live_pins().pop(request_id, None) is not None

    def warm_up(self):
        pass

    def stats(self):
        options, pinned = self.info.options, self._pinned()
        live = sum(len(samples) for _, _, samples in self.requests.values())
        unused = ("preemptions", "compiles", "pages_saved_by_sharing", "drafted_tokens", "accepted_tokens")
        unused += ("acceptance_rate", "cached_tokens_host", "cached_tokens_disk", "device_bytes_in_use")
        return dict.fromkeys(unused, 0) | {
            "pages_total": options.num_pages,
            "pages_in_use": live + len(pinned),
            "pages_cached": len(self.cached.keys() - pinned),
            "pages_pinned": len(pinned),
            "cache_bytes_in_use": (live + len(pinned)) * options.page_size,
            "kv_bytes_per_token": 1,
            "running": min(live, options.max_num_seqs),
            "waiting": max(live - options.max_num_seqs, 0),
            "steps": self.steps,
            "prompt_tokens": self.counts["prompt"],
            "generated_tokens": self.counts["generated"],
            "cached_tokens_device": self.counts["cached"],
            "tokens_per_step": float(self.burst if self.counts["generated"] else 0),
            "aborts": self.aborts,
            "pins": len(self.pins),
        }

    def close(self):
        self.closed = True

    def _end(self, request_id, sample):
        request, _, samples = self.requests[request_id]
        if ended := samples.pop(sample, None):
            self._cache(request, ended.tokens[:-1])  # the last token was never fed back
        if sample is None or not samples:
            del self.requests[request_id]
            self.reported.discard(request_id)
            self.pinning.pop(request_id, None)

    def _advance(self, request, text, samples):
        if "<die>" in text:
            raise RuntimeError("the device is gone")
        error = self._hold(request) if request.id in self.pinning else None
        if "<fail>" in text and any(len(sample.tokens) >= 2 for sample in samples.values()):
            error = GenerationError("the logits are not finite")
        if error:
            self._end(request.id, None)
            return [Event(request.id, 0, [], error=error)]
        news = [(index, *self._draw(request, sample)) for index, sample in samples.items()]
        if request.params.beam_width > 1:
            if not all(reason for _, _, reason in news):
                return []
            # Beams arrive whole, best first.
            beams = [(samples[index].tokens, reason) for index, _, reason in news]
            power = request.params.length_penalty
            beams.sort(key=lambda beam: -sum(map(logprob, beam[0])) / len(beam[0]) ** power)
            news = [(rank, *beam) for rank, beam in enumerate(beams)]
        return [self._event(request, *each) for each in news]

    def _draw(self, request, sample):
        """The sample's new tokens, and why it has ended if it has."""
        tokens, start = sample.tokens, len(sample.tokens)
        while True:
            if tokens and tokens[-1] in request.stop_token_ids:
                return tokens[start:], "stop"
            if len(tokens) == request.max_tokens:
                return tokens[start:], "length"
            if len(tokens) == start + self.burst:
                return tokens[start:], None
            tokens.append(self._next_token(request, sample))

    def _next_token(self, request, sample):
        made = len(sample.tokens)
        token = self.letters[(sample.key >> made % 16) * (made + 1) % 26]
        if sample.script and made < len(sample.script):
            token = sample.script[made]
        if made < request.params.min_tokens and token in request.stop_token_ids:
            token = next(letter for letter in self.letters if letter not in request.stop_token_ids)
        if sample.matcher:
            mask = np.zeros((1, -(-self.info.vocab_size // 32)), np.uint32)
            assert not fill_masks(mask, [(sample.matcher, 0, ())])
            legal = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            token = token if token in legal else legal[-1]
            if token not in request.stop_token_ids:
                sample.matcher.advance(token)
        return token

    def _event(self, request, index, tokens, reason):
        report = None if request.id in self.reported else self._report(request)
        self.counts["generated"] += len(tokens)
        if reason:
            self._end(request.id, index)
        logprobs = self._logprobs(tokens, request.params.logprobs)
        return Event(request.id, index, tokens, reason, *logprobs, report)

    def _report(self, request):
        self.reported.add(request.id)
        wanted, first = request.params.prompt_logprobs, request.score_from
        # The token before the first one that needs a logprob must be computed.
        reusable = request.prompt[: (len(request.prompt) if wanted is None else first) - 1]
        known = self.cached.keys() | self._pinned() if self.pins else self.cached
        hits = itertools.takewhile(known.__contains__, self._page_keys(request.salt, reusable))
        cached = len(list(hits)) * self.info.options.page_size
        self._cache(request, [])
        self.counts.update(prompt=len(request.prompt), cached=cached)
        scores = self._logprobs(request.prompt[first:], wanted)
        return PromptReport(cached, *(None if each is None else [None] * first + each for each in scores))

    def _logprobs(self, tokens, count):
        if count is None:
            return None, None
        top = [{(t + k) % self.info.vocab_size: logprob(t) - k for k in range(count)} for t in tokens]
        return [logprob(t) for t in tokens], top if count else None

    def _page_keys(self, salt, tokens):
        size = self.info.options.page_size
        pages = (tuple(tokens[end - size : end]) for end in range(size, len(tokens) + 1, size))
        return list(itertools.accumulate(pages, lambda *parts: hash(parts), initial=salt))[1:]

    def _cache(self, request, output):
        if self.info.options.prefix_caching:
            room = self.info.options.num_pages
            self.cached |= dict.fromkeys(self._page_keys(request.salt, request.prompt + output)[:room])
            for key in list(itertools.islice(self.cached, max(len(self.cached) - room, 0))):
                del self.cached[key]

    @property
    def _most_pinned(self):
        return int(self.info.options.num_pages * PINNED_SHARE)

    def _live_pins(self):
        self.pins = {key: pin for key, pin in self.pins.items() if pin[0] > time.monotonic()}
        return self.pins

    def _pinned(self):
        return {key for _, keys in self._live_pins().values() for key in keys}

    def _hold(self, request):
        """Pins a computed prompt, or returns the error."""
        seconds, keys = self.pinning.pop(request.id), self._page_keys(request.salt, request.prompt)
        if len(self._pinned().union(keys)) > self._most_pinned:
            return Overloaded("pins would take too much of the pool")
        self.pins[request.id] = time.monotonic() + seconds, keys
        return None
