import json

import pytest

from jkv.text.tokenizer import Tokenizer
from tests.fake_core import added_token, write_tokenizer

BOS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
)
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def write_sentencepiece(folder, style):
    """Llama 2's kind of tokenizer: byte fallback, a space in front of the text, and BOS."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁ehilort", "▁h", "▁hi", "he"]
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    pipeline = {
        "version": "1.0",
        "added_tokens": [added_token(i, piece) for i, piece in enumerate(pieces[:3])],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "merges": [["▁", "h"], ["▁h", "i"], ["h", "e"]],
        },
    }
    if style == "metaspace":
        pipeline["pre_tokenizer"] = METASPACE
    else:
        steps = [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]
        pipeline["normalizer"] = {"type": "Sequence", "normalizers": steps}
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    settings = {
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": BOS_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session", params=["metaspace", "prepend"])
def sentencepiece(request, tmp_path_factory):
    return Tokenizer(write_sentencepiece(tmp_path_factory.mktemp("spm"), request.param))


@pytest.fixture(scope="session", params=["bytes", "metaspace", "prepend"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    is_bytes = request.param == "bytes"
    return Tokenizer(write_tokenizer(folder) if is_bytes else write_sentencepiece(folder, request.param))
