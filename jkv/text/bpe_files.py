"""Byte-level tokenizers that are saved as vocab.json and merges.txt, which is older than tokenizer.json.

Those files do not say how text is split into words. In transformers, the tokenizer's class does.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jkv.models.checkpoints.storage import read_json


@dataclass(frozen=True)
class TokenizerClass:
    tokens: dict[str, str]
    """The special tokens of a checkpoint that names none."""
    nfc: bool = False
    words: str | None = None
    """The pattern of a word, if it is not GPT-2's."""
    strips: bool = True
    """Whether a special token may swallow the spaces beside it."""


_END = "<|endoftext|>"
_GPT2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CLASSES = {
    "GPT2Tokenizer": TokenizerClass(_GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(_GPT2_TOKENS | {"pad_token": "<|padding|>"}, nfc=True),
    "Qwen2Tokenizer": TokenizerClass(
        {"eos_token": _END, "unk_token": _END, "pad_token": _END}, nfc=True, words=_QWEN2_WORDS, strips=False
    ),
}
_CLASS_OF_FAMILY = {
    "gpt2": "GPT2Tokenizer",
    "opt": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}


def find_class(settings: dict[str, Any], config: dict[str, Any]) -> TokenizerClass | None:
    """The class that transformers would choose, if jkv knows it."""
    family = config.get("jkv_regrouped", {}).get("family") or config.get("model_type")
    stated = settings.get("tokenizer_class") or config.get("tokenizer_class")
    # transformers distrusts the class that a Qwen2 checkpoint states.
    name = stated.removesuffix("Fast") if stated and family != "qwen2" else _CLASS_OF_FAMILY.get(str(family))
    if not (name or settings):  # transformers reads no such folder, but training from scratch writes them
        name = "GPT2Tokenizer"
    # The first setting names code in the checkpoint, and the second turns special tokens into plain text.
    if settings.get("auto_map") or settings.get("split_special_tokens"):
        return None
    return CLASSES.get(str(name))


def pipeline(
    folder: Path,
    kind: TokenizerClass,
    settings: dict[str, Any],
    added: list[dict[str, Any]],
    named: dict[str, str],
) -> dict[str, Any]:
    """What tokenizer.json would hold. `added` has the added tokens in order, and `named` BOS and EOS."""
    vocab = read_json(folder / "vocab.json")
    merges = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
    new = [token["content"] for token in added if token["content"] not in vocab]
    ids = vocab | {text: i for i, text in enumerate(new, len(vocab))}

    byte_level = {"type": "ByteLevel", "trim_offsets": False, "use_regex": not kind.words}
    byte_level["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    split = {"type": "Split", "pattern": {"Regex": kind.words}, "behavior": "Isolated", "invert": False}

    ends = {end: named.get(f"{end}_token") for end in ("bos", "eos") if settings.get(f"add_{end}_token")}
    before, after = (
        [{"SpecialToken": {"id": ends[end], "type_id": 0}}] if ends.get(end) else [] for end in ("bos", "eos")
    )
    single = [*before, {"Sequence": {"id": "A", "type_id": 0}}, *after]
    return {
        "version": "1.0",
        "added_tokens": [token | {"id": ids[token["content"]]} for token in added],
        "normalizer": {"type": "NFC"} if kind.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]}
        if kind.words
        else byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in ends.values() if t},
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": [line.split(" ") for line in merges if line and not line.startswith("#version")],
        },
    }
