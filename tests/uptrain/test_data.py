import json

import numpy as np
import pytest

from jkv import InvalidConfig
from jkv.text.tokenizer import Tokenizer
from jkv.uptrain import data
from jkv.uptrain.data import Corpus, Position, Sequences
from tests import tiny


@pytest.fixture
def corpus(tmp_path):
    tiny.write_tokenizer(tmp_path)

    def make(files, field="text"):
        for name, content in files.items():
            (tmp_path / name).write_text(content)
        return Corpus([tmp_path / name for name in files], Tokenizer(tmp_path), field)

    return make


def records(texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts)


def test_documents_are_joined_by_eos(corpus):
    files = {"a.txt": "ab\nc", "empty.txt": "", "b.jsonl": records(["d", "", "ef"], "body")}
    assert corpus(files, "body").head(99) == [*b"ab\nc", tiny.EOS, *b"d", tiny.EOS, *b"ef", tiny.EOS]


def test_reading_stops_where_the_tokens_suffice(corpus):
    assert corpus({"a.jsonl": records(["abc"]) + "not JSON"}).head(2) == [*b"ab"]


def test_an_epoch_holds_all_the_text_in_a_new_order(corpus):
    text = bytes(range(33, 127))
    sequences = Sequences(corpus({"a.txt": text.decode()}), 10, 0, Position())
    first, second = sequences.take(10), sequences.take(10)
    assert set(first.ravel()) == {*text, tiny.EOS}
    assert (np.diff(first[:, :-1]) == 1).all()
    assert sorted(first.tolist()) == sorted(second.tolist())
    assert first.tolist() != second.tolist()
    assert sequences.position.epoch == 1
    assert Sequences(corpus({"a.txt": text.decode()}), 10, 1, Position()).take(10).tolist() != first.tolist()


def test_every_position_resumes_exactly(corpus, monkeypatch):
    monkeypatch.setattr(data, "SHUFFLE_TOKENS", 30)
    texts = [f"document {index} " * (index % 4) for index in range(12)]
    source = corpus({"a.jsonl": records(texts), "b.txt": "plain text " * 5, "c.jsonl": records(texts[:3])})
    sequences = Sequences(source, 8, 3, Position())
    positions, rows = zip(*((sequences.position, sequences.take(1)[0]) for _ in range(100)), strict=True)
    assert positions[-1].epoch == 2
    for index, position in enumerate(positions[:-6]):
        np.testing.assert_array_equal(Sequences(source, 8, 3, position).take(6), rows[index : index + 6])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "fine"}\n{"body": "x"}', "line 2: expected an object with text under 'text'"),
        ('{"text": 3}', "line 1: expected an object"),
        ('{"text": "\\ud800"}', "line 1: the text is not valid Unicode"),
        ("{", "line 1: not valid JSON"),
        ('{"text": "abc"}', "has 4 tokens; a sequence needs 8"),
        ("", "has 0 tokens"),
    ],
)
def test_bad_data_is_named(corpus, content, message):
    with pytest.raises(InvalidConfig, match=message):
        Sequences(corpus({"a.jsonl": content}), 8, 0, Position()).take(1)
