# ruff: noqa: RUF001
import pytest

from jkv import InvalidConfig
from jkv.userfiles import iter_jsonl, iter_text, read_jsonl, read_text, read_toml


@pytest.fixture(params=["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def saved(request, tmp_path):
    """Yields a path to the text in each form that this encoding is saved in."""

    def forms(text):
        for mark in ("", "\ufeff"):
            for newline in ("\n", "\r\n", "\r"):
                (tmp_path / "file").write_bytes((mark + text.replace("\n", newline)).encode(request.param))
                yield tmp_path / "file"

    return forms


def test_text_is_the_same_however_it_was_saved(saved):
    text = "né 😀\n\n日本語 \u2028 text\n" * 3
    for path in saved(text):
        assert read_text(path) == "".join(iter_text(path, chars=4)) == text


def test_jsonl_is_the_same_however_it_was_saved(saved):
    for path in saved('{"a": "é\u2028"}\n\n  \n\ufeff[2]'):
        assert list(read_jsonl(path)) == [(1, {"a": "é\u2028"}), (4, [2])]


def test_toml_is_the_same_however_it_was_saved(saved):
    for path in saved('# é\nname = "日本"\nsize = 16'):
        assert read_toml(path) == {"name": "日本", "size": 16}


@pytest.mark.parametrize(
    "text",
    [
        "Съешь же ещё этих мягких французских булок, да выпей чаю.",
        "مرحبا بك في العالم",
        "今天天气很好。我们去公园散步吧。",
    ],
)
def test_a_sentence_with_few_ascii_characters_is_read(saved, text):
    for path in saved(text):
        assert read_text(path) == text


def test_a_long_file_is_read_wherever_its_sample_ends(saved):
    for shift in range(4):
        text = "The weather is fine today, and we are glad. " * 46 + "x" * shift + " Ура 😀😀😀" * 200
        for path in saved(text):
            assert read_text(path) == text


@pytest.mark.parametrize("text", [".progress`", "].", "бкБо", "\x1b[31merror\x1b[0m\x07\n"])
def test_odd_utf8_is_not_taken_for_utf16(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("damage", [b"\xe9", b"\xff\xfe", b"\0"])
def test_damaged_utf8_rows_fail_alone(tmp_path, damage):
    row = '{"prompt": "Привет, как дела сегодня?"}\n'.encode()
    for padding in (b"", b" "):  # Only an even number of bytes could be UTF-16.
        (tmp_path / "rows").write_bytes(row + row[:12] + damage + padding + row[12:] + row)
        assert [bool(line.error) for line in iter_jsonl(tmp_path / "rows")] == [False, True, False]


def test_a_bad_line_spoils_no_other(tmp_path):
    lines = [b"1", b'"caf\xe9"', b"{", b"[" * 9000, b"9" * 5000, b'"' + b"a" * 200_000 + b'"', b"7"]
    (tmp_path / "rows").write_bytes(b"\n".join(lines))
    first, *bad, last = iter_jsonl(tmp_path / "rows", max_chars=10_000)
    assert (first[:3], last[:3]) == ((1, 1, None), (7, 7, None))
    for line, reason in zip(bad, ["UTF-8", "column 2", "JSON", "digits", "10000 characters"], strict=True):
        assert reason in line.error


@pytest.mark.parametrize(
    ("read", "content", "reason"),
    [
        (read_text, b"a\nb\ncaf\xe9", "file, line 3: .*UTF-8"),
        (read_text, b"some text\n\0", "file, line 2: .*UTF-8"),
        (lambda path: list(iter_text(path, chars=2)), b"a\nb\ncaf\xe9", "file, line 3: .*UTF-8"),
        (lambda path: list(read_jsonl(path)), b"1\n\n{", "file, line 3: not valid JSON"),
        (read_toml, b"a = 1\nb = ?", "file is not valid TOML: .*line 2"),
        (read_toml, b"a = " + b"[" * 5000, "file is n"),
        (read_toml, b"#" * 2**21, "more than 1048576"),
        (read_toml, None, "cannot read .*file: No such file"),
    ],
    ids=range(8),
)
def test_errors_name_the_file_and_line(tmp_path, read, content, reason):
    if content:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(InvalidConfig, match=reason):
        read(tmp_path / "file")
