import asyncio
import gc
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import jkv
from jkv import SamplingParams
from jkv.frontend.backend import ThreadBackend
from tests.fake_core import EOS, FakeCore, logprob

SHORT = SamplingParams(max_tokens=8)
PREFIX = "a prefix that is longer than a page"


@pytest.fixture
def core(folder):
    return FakeCore(folder, delay=0.001, max_model_len=10**6)


@pytest.fixture
def llm(core):
    with jkv.LLM(ThreadBackend(core)) as llm:
        yield llm


def test_results_come_in_order_with_their_own_params(llm):
    params = [SamplingParams(max_tokens=9, n=2), SamplingParams(max_tokens=2), SamplingParams(max_tokens=0)]
    first, second, third = llm.generate(["say:héllo;", [1, 2, 3], "x"], params)
    assert [(o.index, o.text, o.finish_reason) for o in first.outputs] == [
        (i, "héllo", "stop") for i in (0, 1)
    ]
    assert first.outputs[0].token_ids == [*"héllo".encode(), EOS]
    assert first.outputs[0].logprobs is None
    assert second.usage == jkv.Usage(prompt_tokens=3, completion_tokens=2, cached_tokens=0)
    assert (third.outputs[0].token_ids, third.outputs[0].finish_reason) == ([], "length")
    assert llm.generate([]) == []


def test_a_list_is_submitted_together(llm):
    llm.generate(["a", "b", "c"] * 20, SHORT)
    assert llm.stats()["steps"] == 8


def test_nothing_runs_if_one_prompt_is_bad(llm, core):
    with pytest.raises(jkv.InvalidRequest, match="prompt 1: the prompt is empty"):
        llm.generate(["fine", ""], SHORT)
    with pytest.raises(jkv.InvalidRequest, match="2 prompts but 1"):
        llm.generate(["a", "b"], [SHORT])
    assert llm.generate("say:ok;")[0].outputs[0].text == "ok"
    assert core.added == 1


def test_chat_gives_the_same_ids_every_way_in(llm):
    messages = [{"role": "user", "content": "say:hi;"}]
    [result] = llm.chat(messages)
    assert result.prompt_token_ids == llm.tokenize(messages)
    assert llm.detokenize(result.prompt_token_ids).endswith("say:hi;<|im_end|>\n<|im_start|>assistant\n")
    assert list(llm.stream(messages))[-1].result.outputs == result.outputs
    assert [each.outputs for each in llm.chat([messages] * 2)] == [result.outputs] * 2
    for bad in ("text", [], [[]], messages[0]):
        with pytest.raises(jkv.InvalidRequest, match="chat takes"):
            llm.chat(bad)


def test_detokenize_checks_its_ids(llm):
    with pytest.raises(jkv.InvalidRequest, match="token id -1"):
        llm.detokenize([-1])


def test_a_stop_string_ends_only_its_own_sample(llm):
    params = SamplingParams(max_tokens=30, n=2, seed=1)
    free = [output.text for output in llm.generate("a", params)[0].outputs]
    stop = free[0][3:7]
    outputs = llm.generate("a", params.replace(stop=stop))[0].outputs
    assert [(o.text, o.finish_reason) for o in outputs] == [(free[0][:3], "stop"), (free[1], "length")]
    assert llm.stats()["aborts"] == 1


def test_score_returns_the_continuations_logprobs(llm):
    text, ids = llm.score("ab", ["cd", [101]], logprobs=2)
    assert (text.prompt_token_ids, text.outputs[0].text) == ([97, 98], "cd")
    assert text.outputs[0].logprobs == [logprob(99), logprob(100)]
    assert [list(top) for top in ids.outputs[0].top_logprobs] == [[101, 102]]
    with pytest.raises(jkv.InvalidRequest, match="continuation 1: the continuation is empty"):
        llm.score("ab", ["c", ""])


def test_priority_reaches_the_engine(llm, core):
    llm.generate("a", SHORT, priority=-3)
    assert core.last_request.priority == -3


def test_a_pin_belongs_to_its_owner(llm):
    alice, bob = llm.owned_by("alice"), llm.owned_by("bob")
    handle = alice.pin(PREFIX, 600)
    assert [view.generate(PREFIX, SHORT)[0].cached_tokens for view in (alice, bob, llm)] == [32, 0, 0]
    assert [view.unpin(handle) for view in (bob, llm, alice, alice)] == [False, False, True, False]
    assert llm.stats()["pins"] == 0


def test_only_the_handle_that_was_issued_releases_a_pin(llm, folder):
    first, second = llm.pin(PREFIX, 600), llm.pin(PREFIX, 600)
    for wrong in (second[:16] + first[16:], first[:-1], "", "\ud800" * len(first), None):
        assert llm.unpin(wrong) is False
    assert llm.stats()["pins"] == 2

    # Replicas number their requests alike, and a client sends each handle to all of them.
    other = FakeCore(folder)
    other.unpin = lambda request_id: True
    with jkv.LLM(ThreadBackend(other)) as replica:
        assert not replica.unpin(first)


def test_it_works_inside_a_running_loop_and_starts_no_thread(llm):
    async def use():
        threads = set(threading.enumerate())
        assert len(llm.generate(["a"] * 200, SHORT)) == 200  # enough for AsyncLLM to use a thread
        assert "".join(chunk.text for chunk in llm.stream("say:b;")) == "b"
        assert llm.unpin(llm.pin(PREFIX, 600)) and llm.stats()["pins"] == 0
        assert set(threading.enumerate()) <= threads

    asyncio.run(use())


def test_closing_a_view_leaves_the_engine_running(core):
    async def use(view):
        async with view:
            await view.generate("a", SHORT)

    backend = ThreadBackend(core)
    with jkv.LLM(backend) as llm:
        with llm.owned_by("a"):
            pass
        assert llm.generate("a", SHORT)
        asyncio.run(use((shared := jkv.AsyncLLM(backend)).owned_by("a")))
        assert asyncio.run(shared.generate("a", SHORT))
    assert core.closed


def test_a_pinned_conversation_is_a_prefix_of_its_next_turn(llm, core):
    system = [{"role": "system", "content": PREFIX}]
    llm.pin(system, 1)
    pinned = core.last_request.prompt
    assert llm.tokenize([*system, {"role": "user", "content": "hi"}])[: len(pinned)] == pinned


def test_bad_pins_are_refused(llm, folder):
    for prefix, seconds in [(PREFIX, 0), (PREFIX, float("nan")), (PREFIX, 10**6), ("short", 1)]:
        with pytest.raises(jkv.InvalidRequest, match=r"seconds|whole pages"):
            llm.pin(prefix, seconds)
    small = jkv.LLM(ThreadBackend(FakeCore(folder, num_pages=8)))
    small.pin(PREFIX, 600)
    with pytest.raises(jkv.Overloaded):
        small.pin(PREFIX.upper(), 1)
    with pytest.raises(jkv.InvalidRequest, match="prefix_caching"):
        jkv.LLM(ThreadBackend(FakeCore(folder, prefix_caching=False))).pin(PREFIX, 1)


def test_threads_get_their_own_answers(llm):
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda i: llm.generate(f"say:{i};")[0].outputs[0].text, range(64)))
    assert texts == [str(i) for i in range(64)]


def test_dropping_a_stream_aborts_it(llm):
    stream = llm.stream("endless")
    next(stream)
    assert llm.stats()["running"] == 1
    del stream
    assert llm.stats()["running"] == 0


def test_ctrl_c_aborts_the_whole_list(llm, core, monkeypatch):
    class Interrupted(threading.Event):
        def wait(self):
            raise KeyboardInterrupt

    monkeypatch.setattr("jkv.frontend.llm.threading", SimpleNamespace(Event=Interrupted))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["endless"] * 3)
    assert (llm.stats()["running"], core.aborts) == (0, 3)


def test_a_failed_request_harms_no_other_call(llm):
    other, received = llm.stream("say:fine;"), []
    first = next(other)
    with pytest.raises(jkv.GenerationError, match="not finite"):
        for chunk in llm.stream("<fail>"):
            received += chunk.token_ids
    assert len(received) == 2
    assert [first, *other][-1].result.outputs[0].text == "fine"


@pytest.mark.parametrize("reason", ["closed", "the device is gone"])
def test_a_stopped_engine_fails_every_caller(core, reason):
    llm = jkv.LLM(ThreadBackend(core))
    stream = llm.stream("endless")
    next(stream)
    calls = [lambda: llm.generate("<die>"), lambda: list(stream), lambda: llm.generate("a"), llm.stats]
    if reason == "closed":
        llm.close()
    for call in calls:
        with pytest.raises(jkv.Unavailable, match=reason):
            call()
    llm.close()
    assert core.closed


def test_a_dropped_llm_closes_once_its_views_are_gone(core):
    view = jkv.LLM(ThreadBackend(core)).owned_by("a")
    gc.collect()
    assert view.generate("a", SHORT)
    del view
    assert core.closed


def test_options_are_checked_before_anything_loads():
    with pytest.raises(jkv.InvalidConfig, match="page_size"):
        jkv.LLM("no/such-model", pagesize=16)


def test_the_async_form_has_the_same_methods():
    def methods(cls):
        members = inspect.getmembers(cls, inspect.isfunction)
        return {name: inspect.signature(f).parameters for name, f in members if not name.startswith("_")}

    assert methods(jkv.AsyncLLM) == methods(jkv.LLM)
