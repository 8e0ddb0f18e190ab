"""Wrote `stored/`, `expected.json` and `surface/`, with the code of release 0.1.0 (commit d01f2d6).

    git worktree add ../released d01f2d6
    JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2 PYTHONPATH=../released:. python tests/released/write.py

It imports that release's internals, so it runs with no other. Never rewrite the files to make a test pass:
users hold files like them. It needs JAX 0.12, which can interpret the GPU kernel.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jkv
from jkv import uptrain
from jkv.models.families import config_from_dict
from jkv.models.saving import save_checkpoint
from jkv.ops.selection import choose_kernels
from jkv.ops.targets import parse_target
from tests import tiny
from tests.released import surface
from tests.released.command import run_jkv

HERE = Path(__file__).resolve().parent
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 2}
FLOAT32 = {"dtype": "float32"}
MARGIN = 0.15  # between the two likeliest tokens, so that no processor's rounding changes an answer

_NARROW = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 32, "tie_word_embeddings": True}
MODELS = {
    "llama": ("llama", _NARROW),
    "mixed": ("gemma3_text", _NARROW | {"num_hidden_layers": 6, "sliding_window_pattern": 3}),
    "windowed": ("mistral", _NARROW),
    "gpt2": ("gpt2", {"hidden_size": 32, "n_inner": 32, "max_position_embeddings": 64}),
}
# The model, the pages of the prompt, and the options. The models' own windows are 24 tokens.
CACHES = {
    "bfloat16": ("llama", 4, {}),
    "int8": ("llama", 4, {"kv_cache_dtype": "int8"}),
    "int4": ("llama", 4, FLOAT32 | {"kv_cache_dtype": "int4"}),
    "fp8": ("llama", 4, FLOAT32 | {"kv_cache_dtype": "fp8"}),
    "mixed": ("mixed", 9, {}),
    "mixed-int8": ("mixed", 9, FLOAT32 | {"kv_cache_dtype": "int8"}),
    "windowed": ("windowed", 8, {}),
    "sinks": ("llama", 4, {"window": 40, "sink_tokens": 3, "page_size": 32}),
    "sharded": ("llama", 2, FLOAT32 | {"tensor_parallel_size": 2}),
    "reference": ("llama", 2, FLOAT32 | {"kernels": "reference", "kv_cache_dtype": "int8"}),
}
FINGERPRINTS = [
    {},
    {"quantization": "int8"},
    {"quantization": "int4"},
    {"window": 20, "stride": 3},
    {"sparse_pages": 2},
    {"kv_cache_dtype": "int8", "kv_calibration": "text.txt", "max_model_len": 300},
]
RUNS = {
    "distilled": {
        "model": "models/gpt2-2",
        "teacher": "models/gpt2",
        "trainable": "attention",
        "optimizer": "adafactor",
    },
    "from-scratch": {"model": "models/gemma-shape", "from_scratch": True, "weight_decay": 0.1},
}


def text(length, seed):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz    ", k=length))


def write_models():
    for name, (family, sizes) in MODELS.items():
        config = config_from_dict(tiny.config_dict(family, **sizes))
        save_checkpoint(f"models/{name}", config, tiny.lively_params(config), dtype="bfloat16")
        tiny.write_tokenizer(f"models/{name}")
    sizes = {"hidden_size": 8, "head_dim": 4, "intermediate_size": 16, "tie_word_embeddings": False}
    shape = tiny.config_dict("gemma3_text", **sizes)
    Path("models/gemma-shape").mkdir()
    Path("models/gemma-shape/config.json").write_text(json.dumps(shape))
    tiny.write_tokenizer("models/gemma-shape")
    Path("text.txt").write_text(text(1200, seed=0))


def ask(llm, prompt, owner=None, **params):
    """What `golden.assert_answers` reads, and whether every token was a clear choice."""
    asked = llm.owned_by(owner) if owner else llm
    [result] = asked.generate([prompt], jkv.SamplingParams(temperature=0, logprobs=2, **params))
    output = result.outputs[0]
    answer = {"prompt": prompt, "params": params} | ({"owner": owner} if owner else {})
    answer |= {"cached_tokens": result.cached_tokens, "token_ids": output.token_ids}
    clear = all(np.ptp(list(top.values())) > MARGIN for top in output.top_logprobs)
    return answer | {"logprobs": np.round(output.logprobs, 5).tolist()}, clear


def clear_prompts(model, options, lengths, count):
    """Starts of one text, after each of which `count` tokens are clear choices."""
    with jkv.LLM(model, **SMALL | options) as llm:
        for seed in itertools.count():
            prompts = [text(length, seed) for length in lengths]
            if all(ask(llm, prompt, max_tokens=count)[1] for prompt in prompts):
                return prompts


def write_cache(name, model, pages, options, count=4, kernels=contextlib.nullcontext):
    """Stores one prompt, then asks a new engine for its first half and for all of it."""
    model, size = f"models/{model}", options.get("page_size", 16)
    prompts = clear_prompts(model, options, [n * size + 1 for n in (pages // 2, pages) if n], count)
    caller = {"owner": "team", "cache_salt": "salt"} if name == "bfloat16" else {}
    options = SMALL | options | {"disk_cache_dir": f"caches/{name}"}
    with kernels(), jkv.LLM(model, **options) as llm:
        ask(llm, prompts[-1], max_tokens=1, **caller)
    with kernels(), jkv.LLM(model, **options) as llm:
        answers = [ask(llm, prompt, max_tokens=count, **caller)[0] for prompt in prompts]
        assert [answer["cached_tokens"] for answer in answers] == [len(prompt) - 1 for prompt in prompts]
        return {"model": model, "options": options, "answers": answers}


def attention_of(chip):
    """Makes an engine on the CPU run the attention kernel that this chip gets."""

    def choose(device, *arguments, **options):
        theirs = choose_kernels(parse_target(chip).stand_ins()[0], *arguments, check=False).attention
        if hasattr(theirs, "interpret"):
            theirs = dataclasses.replace(theirs, interpret=True)
        return dataclasses.replace(choose_kernels(device, *arguments, reference=True), attention=theirs)

    return lambda: mock.patch("jkv.runtime.program.choose_kernels", choose)


def fingerprint(options):
    with jkv.LLM("models/llama", **SMALL | options) as llm:
        return {"options": SMALL | options, "fingerprint": llm.info()["fingerprint"]}


def write_job(name, rows, flags):
    """Runs a job to its end, then cuts the output as a kill in the middle of its fourth row would."""
    source, target = Path(f"jobs/{name}.jsonl"), Path(f"jobs/{name}.out.jsonl")
    source.parent.mkdir(exist_ok=True)
    source.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    arguments = f"batch {source} {target} {flags} --max-num-batched-tokens 4 --max-num-seqs 1".split()
    status, _ = run_jkv(*arguments, "--max-in-flight", 1)
    lines = target.read_bytes().splitlines(keepends=True)
    target.write_bytes(torn := b"".join(lines[:3]) + lines[3][:20])
    _, summary = run_jkv(*arguments, "--json")
    target.write_bytes(torn)
    rest = [json.loads(line) for line in lines[3:]]
    return {"arguments": arguments, "status": status, "summary": json.loads(summary), "rest": rest}


def write_jobs():
    rows = [
        {"id": "first", "prompt": "The tide"},
        '{"id": "broken", "prompt":',
        {"prompt": [5, 6, 7], "n": 2},
        {"id": 40, "messages": [{"role": "user", "content": "Hi"}]},
        {"id": "greedy", "prompt": "The boats", "temperature": 0, "max_tokens": 3},
        {"prompt": "The sand", "seed": 9},
    ]
    calls = [
        {"custom_id": f"call-{n}", "method": "POST", "url": "/v1/completions"}
        | {"body": {"prompt": prompt, "temperature": 0, "max_tokens": 2}}
        for n, prompt in enumerate(clear_prompts("models/mixed", {}, range(5, 10), count=2))
    ]
    return {
        "rows": write_job("rows", rows, "--model models/llama --dtype float32 --max-tokens 5 --seed 1"),
        "openai": write_job("openai", calls, "--model models/mixed"),
        "small-pool": write_job("small-pool", calls, "--model models/mixed --num-pages 6"),
    }


def write_conversion(model, kv_heads):
    out = f"models/{model}-{kv_heads}"
    uptrain.convert(f"models/{model}", out, kv_heads=kv_heads, calibration="text.txt")
    [prompt] = clear_prompts(out, FLOAT32, [17], count=4)
    with jkv.LLM(out, **SMALL | FLOAT32) as llm:
        answers = [ask(llm, prompt, max_tokens=4)[0]]
    return {"model": out, "options": SMALL | FLOAT32, "answers": answers}


def write_run(name, settings):
    """Stops a run of five steps after the third, one past its checkpoint. Another runs undisturbed."""
    settings = settings | {"data": "text.txt", "sequence_length": 32, "batch_size": 2, "tokens": 5 * 64}
    settings |= {"learning_rate": 0.02, "checkpoint_every": 2, "output_dir": f"runs/{name}"}
    config, device, steps = uptrain.TrainConfig(**settings), jax.devices()[:1], []

    def stop(metrics):
        if metrics["step"] == 3:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        uptrain.train(config, devices=device, on_step=stop)
    uptrain.train(config.replace(output_dir="scratch/run"), devices=device, on_step=steps.append)
    uptrain.export(config.output_dir, "scratch/export")
    perplexity = uptrain.perplexity("scratch/export", "text.txt", max_tokens=64)
    shutil.rmtree("scratch")
    for marker in config.output_dir.rglob("commit_success.txt"):  # Orbax notes the full path, for people.
        marker.write_text(marker.read_text().replace(f"{Path.cwd()}/", ""))
    steps = [{key: value for key, value in step.items() if key != "seconds"} for step in steps]
    return {"settings": settings, "steps": steps[2:], "exported_perplexity": perplexity}


def write_surface():
    model = Path("models/llama").resolve()
    parts = {
        "python": surface.python_names(),
        "commands": surface.commands(),
        "reports": surface.reports(model, "text.txt"),
        "server": surface.server(model),
    }
    (HERE / "surface").mkdir(exist_ok=True)
    for name, facts in parts.items():
        (HERE / "surface" / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(set(facts))))


def main():
    assert not Path(jkv.__file__).is_relative_to(HERE.parents[1]), "put the release first on PYTHONPATH"
    (HERE / "stored").mkdir()
    os.chdir(HERE / "stored")
    write_models()
    expected = {
        "caches": {name: write_cache(name, *case) for name, case in CACHES.items()},
        "chips": {
            chip: write_cache(chip, "llama", 1, {}, count=1, kernels=attention_of(chip))
            for chip in ("a100", "h100", "v6e")
        },
        "fingerprints": [fingerprint(options) for options in FINGERPRINTS],
        "jobs": write_jobs(),
        "conversions": {"standard": write_conversion("llama", 1), "regrouped": write_conversion("gpt2", 2)},
        "runs": {name: write_run(name, settings) for name, settings in RUNS.items()},
    }
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    write_surface()


if __name__ == "__main__":
    main()
