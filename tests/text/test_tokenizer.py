import json

import pytest

from jkv import InvalidRequest, ModelError
from jkv.text.tokenizer import Tokenizer
from tests.fake_core import write_tokenizer


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("text", ["hi there", "né 😀\n日本語", "a  b\t"])
def test_decoding_inverts_encoding(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("text", ["hi", " hi", "  hi", "\nhi", "😀"])
def test_a_continuation_spells_exactly_its_text(tokenizer, text):
    assert tokenizer.output_bytes(tokenizer.encode_continuation(text)) == text.encode()


def test_eos_ids_come_from_every_file(tmp_path):
    write_tokenizer(tmp_path)
    edit(tmp_path / "generation_config.json", eos_token_id=[256, 257])
    edit(tmp_path / "config.json", eos_token_id=10, text_config={"eos_token_id": [11, 9999]})
    assert set(Tokenizer(tmp_path).eos_token_ids) == {256, 257, 258, 10, 11}


def test_vocab_size_and_digest_cover_real_tokens_only(tmp_path):
    plain, padded, grown = (write_tokenizer(tmp_path / name) for name in "abc")
    edit(padded / "config.json", vocab_size=320)
    edit(grown / "tokenizer_config.json", added_tokens_decoder={"259": {"content": "<x>", "special": True}})
    plain, padded, grown = map(Tokenizer, (plain, padded, grown))
    assert (plain.vocab_size, padded.vocab_size, grown.vocab_size) == (259, 259, 260)
    assert plain.vocab_digest() == padded.vocab_digest() != grown.vocab_digest()
    assert grown.encode("a<x>") == [97, 259]


def test_saved_truncation_is_ignored(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit(write_tokenizer(tmp_path) / "tokenizer.json", truncation=truncation)
    assert Tokenizer(tmp_path).encode("abcd") == list(b"abcd")


def test_vocab_and_merges_files_stand_in_for_tokenizer_json(tmp_path):
    vocab = {"</s>": 0, "a": 1, "b": 2, "Ġ": 3, "ab": 4, "Ġab": 5}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", encoding="utf-8")
    edit(tmp_path / "tokenizer_config.json", bos_token="</s>", eos_token="</s>", add_bos_token=True)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("ab ab</s>") == [0, 4, 5, 0]
    assert (tokenizer.output_bytes([0, 5]), tokenizer.eos_token_ids) == (b" ab", (0,))


def test_a_checkpoint_without_a_tokenizer_takes_only_ids(tmp_path):
    edit(tmp_path / "config.json", vocab_size=50, eos_token_id=2)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eos_token_ids, tokenizer.output_bytes([7])) == (50, (2,), b"")
    with pytest.raises(InvalidRequest, match="only token ids"):
        tokenizer.encode("hello")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_cut_off_file_is_a_named_error(tmp_path, name):
    path = write_tokenizer(tmp_path) / name
    path.write_text(path.read_text()[:40])
    with pytest.raises(ModelError, match="again"):
        Tokenizer(tmp_path)
