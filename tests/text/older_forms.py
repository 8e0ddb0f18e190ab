"""Tokenizer folders in the forms that came before tokenizer.json, over a small trained vocabulary."""

import functools
import json
import random
from collections import Counter
from itertools import pairwise

TEXTS = [
    "Built in 1987.\n\nreturn x",
    "It'S cafe\u0301 (time)  \r\n 😀",
    "a<|endoftext|>b </s> c<s><|padding|>",
    "<|im_start|>user <tool> x <mask> y<|im_end|>\n<pad><image>",
    "",
]


@functools.cache
def _merges():
    """Pairs from TEXTS, learnt without splitting it into words, so that each rule for words shows."""
    others = iter(range(256, 512))
    chars = [chr(b if 32 < b < 127 or (b > 160 and b != 173) else next(others)) for b in range(256)]
    pairs = Counter(pairwise(chars[byte] for byte in " ".join(TEXTS[:2]).encode()))
    merges = sorted(pairs, key=lambda pair: (not "".join(pair).isdigit(), -pairs[pair]))
    return chars, merges


def write(folder, model_type, *, specials=("<|endoftext|>",), **files):
    """`files` are the JSON files beside the vocabulary, by stem. Added tokens start at `size()`."""
    folder.mkdir(parents=True, exist_ok=True)
    chars, merges = _merges()
    tokens = [*chars, *map("".join, merges), *specials]
    (folder / "merges.txt").write_text(
        "".join(f"{' '.join(m)}\n" for m in [("#version:", "0.2"), *merges]), "utf-8"
    )
    files["vocab"] = {token: i for i, token in enumerate(tokens)}
    files["config"] = {"model_type": model_type} | files.get("config", {})
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def size(specials=1):
    return 256 + len(_merges()[1]) + specials


def write_random(folder, seed):
    """A folder with a random mix of the places where transformers has kept each setting."""
    rng = random.Random(seed)

    def some(**values):
        return {key: value for key, value in values.items() if rng.random() < 0.4}

    def roles(**extra):
        names = some(bos_token="<s>", eos_token=rng.choice(["</s>", "<|im_end|>"]), pad_token="<pad>")
        flags = {"lstrip": rng.random() < 0.5, "rstrip": rng.random() < 0.5, "normalized": rng.random() < 0.5}
        return {k: {"content": v} | flags | extra if rng.random() < 0.4 else v for k, v in names.items()}

    specials = rng.choice([(), ("<|endoftext|>",), ("<s>", "</s>", "<|endoftext|>")])
    added = dict(enumerate(["<|im_start|>", "<tool>", "<|im_end|>"], size(len(specials))))
    extra = {"additional_special_tokens": ["<|im_start|>", "<mask>"]}
    settings = roles(__type="AddedToken") | some(
        tokenizer_class=rng.choice(["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizerFast"]),
        add_prefix_space=True,
        add_bos_token=True,
        add_eos_token=True,
        image_token="<image>",
        added_tokens_decoder={i: {"content": t, "special": t != "<tool>"} for i, t in added.items()},
        **extra,
    )
    files = some(special_tokens_map=roles() | some(**extra), added_tokens={t: i for i, t in added.items()})
    model_type = rng.choice(["gpt2", "opt", "gpt_neox", "qwen2", "qwen3"])
    return write(folder, model_type, specials=specials, tokenizer_config=settings, **files)
