"""Reads the tokenizer's files in a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from jkv.errors import ModelError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}. Download or save the checkpoint again") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like, which are stored either as text or as an object."""
    values = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    return {name: text for name, text in values.items() if name.endswith("_token") and isinstance(text, str)}


def load_pipeline(folder: Path, settings: dict[str, Any]) -> Any:
    """An editable `tokenizers.Tokenizer`, or None when the folder has no files to make one from."""
    try:
        if (folder / "tokenizer.json").exists():
            pipeline = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
            pipeline = tokenizers.Tokenizer.from_str(json.dumps(_gpt2_pipeline(folder, settings)))
        else:
            return None
        # Some checkpoints list added tokens in tokenizer_config.json only.
        listed = settings.get("added_tokens_decoder", {})
        pipeline.add_tokens(
            [
                tokenizers.AddedToken(token["content"], **{k: token[k] for k in _TOKEN_FLAGS if k in token})
                for _, token in sorted(listed.items(), key=lambda item: int(item[0]))
            ]
        )
    except Exception as error:  # tokenizers raises bare Exceptions
        raise ModelError(
            f"cannot read the tokenizer in {folder}: {error}. Download or save the checkpoint again"
        ) from None
    return pipeline


def make_codec(pipeline: Any) -> Any:
    """The object that encodes and decodes, never padding or truncating."""
    if hasattr(pipeline, "compile"):  # tokenizers 1.0 and later
        pipeline.padding = pipeline.truncation = None
        try:
            return pipeline.compile()
        except ValueError as error:
            raise ModelError(f"the checkpoint's tokenizer is not supported: {error}") from None
    pipeline.no_padding()
    pipeline.no_truncation()
    return pipeline


def _gpt2_pipeline(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What tokenizer.json would hold for a checkpoint older than that format, such as OPT."""
    vocab = read_json(folder / "vocab.json")
    merges = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
    named = {name: text for name, text in named_tokens(settings).items() if text in vocab}
    byte_level = {"type": "ByteLevel", "trim_offsets": False, "use_regex": True}
    byte_level["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    processor = None
    if settings.get("add_bos_token") and (bos := named.get("bos_token")):
        parts = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        processor = {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": [*parts, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {bos: {"id": bos, "ids": [vocab[bos]], "tokens": [bos]}},
        }
    return {
        "version": "1.0",
        "added_tokens": [
            dict.fromkeys(_TOKEN_FLAGS, False) | {"id": vocab[text], "content": text, "special": True}
            for text in sorted(set(named.values()), key=vocab.__getitem__)
        ],
        "pre_tokenizer": byte_level,
        "post_processor": processor,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": [line.split(" ") for line in merges if line and not line.startswith("#version")],
        },
    }
