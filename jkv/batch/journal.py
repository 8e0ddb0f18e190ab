"""Keeps track of which rows of a batch job are done. The output file is the only record of that.

OUT.progress says which input and settings the output belongs to, and holds the job's lock. The index of ids
is a temporary database, built anew from the two files at each start.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from jkv.batch.rows import Json, Row, encode, read_row
from jkv.errors import Error, InvalidConfig
from jkv.userfiles import MAX_LINE_CHARS, Line, iter_jsonl

PROGRESS_VERSION = 1

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (line INTEGER PRIMARY KEY, digest BLOB, id TEXT, done INTEGER DEFAULT 0);
CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
CREATE TABLE kept (offset INTEGER PRIMARY KEY);
"""
_CHANGES = {"input": "the input", "sampling": "the sampling flags", "model": "the model or its options"}


class Journal:
    """Call `resume` before `pending` and `append`. The counts include earlier runs."""

    def __init__(self, source: Path, target: Path, sampling: Json, max_model_len: int | None = None) -> None:
        """`max_model_len` is the limit that the user asked for, if any."""
        self._asked_len = max_model_len
        self.source, self.target = source, Path(os.path.realpath(target))
        self._progress_path, self._rewrite_path = (
            Path(f"{self.target}.{end}") for end in ("progress", "mending")
        )
        self.total = self.answered = self.failed = self.retryable = 0
        self._openai = False
        self._check_paths()
        with contextlib.ExitStack() as self._stack:
            self._index = self._stack.enter_context(contextlib.closing(sqlite3.connect("")))
            self._index.executescript(_SCHEMA)
            self._identity = {"input": self._index_input(), "sampling": json.loads(json.dumps(sampling))}
            self._progress = self._lock()
            self._check_resumable()
            self._stack = self._stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._stack.close()
        if isinstance(error, sqlite3.Error):
            raise Error(f"cannot keep the index of ids in the temporary folder: {error}")

    def resume(self, model: Json) -> None:
        """Reads the output of earlier runs, and removes half-written lines and retryable errors from it."""
        self._identity["model"] = model
        if self._check_resumable():
            self._repair_output()
        else:
            self._progress.truncate(0)
            self._progress.write(encode({"version": PROGRESS_VERSION} | self._identity))
            _sync(self._progress)
        self._output = self._stack.enter_context(self.target.open("ab"))
        self._stack.callback(_sync, self._output)

    def pending(self) -> Iterator[Row]:
        """The rows with no output row yet, in order."""
        indexed = self._index.execute(
            "SELECT digest, done, ids.line FROM rows LEFT JOIN ids USING (id) ORDER BY rows.line"
        )
        changed = InvalidConfig(f"{self.source} changed while the job ran")
        for line in iter_jsonl(self.source):
            digest, done, first = indexed.fetchone() or (None, None, None)
            if digest != _digest(line):
                raise changed
            if not done:
                row = read_row(line, openai=self._openai)
                if row.problem and first:  # Its line number is another row's id, so it gets no id.
                    row = dataclasses.replace(row, id=None)
                elif not row.problem and first != row.line:
                    row = dataclasses.replace(row, problem=f"the id is already that of line {first}")
                yield row
        if indexed.fetchone():
            raise changed

    def append(self, output: Json) -> None:
        self._output.write(encode(output))
        self._output.flush()
        self._count(output.get("error"))

    def _count(self, error: Json | None) -> None:
        self.answered += not error
        self.failed += bool(error)
        self.retryable += bool(error and error["retryable"])

    def _check_paths(self) -> None:
        if not self.source.is_file():
            why = "is not a regular file" if self.source.exists() else "does not exist"
            raise InvalidConfig(f"{self.source} {why}; a job needs a file that it can read again")
        if not self.target.parent.is_dir():
            raise InvalidConfig(f"cannot write {self.target}: it is not in a folder that exists")
        for path in (self.target, self._progress_path, self._rewrite_path):
            if path.exists() and path.samefile(self.source):
                raise InvalidConfig(f"writing {path} would overwrite the input")
            if path.exists() and not path.is_file():
                raise InvalidConfig(f"{path} is not a regular file; a job needs one to resume from")
        if self._has_output() and not self._progress_path.exists():
            raise InvalidConfig(
                f"{self.target} exists without {self._progress_path.name}, so it is not a job's output; "
                "delete it or name another"
            )

    def _has_output(self) -> bool:
        return self.target.exists() and self.target.stat().st_size > 0

    def _lock(self) -> BinaryIO:
        file = self._stack.enter_context(self._progress_path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidConfig(f"another job is writing {self.target}") from None
        return file

    def _index_input(self) -> str:
        """Returns a digest that does not depend on the file's encoding or line endings."""
        whole = hashlib.sha256()
        for line in iter_jsonl(self.source):
            row, digest = read_row(line), _digest(line)
            id = json.dumps(row.id)
            self._index.execute("INSERT INTO rows VALUES (?, ?, ?, 0)", (row.line, digest, id))
            if not row.problem:
                self._index.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (id, row.line))
            whole.update(digest)
            self._openai |= row.openai
            self.total += 1
        return whole.hexdigest()

    def _unchanged(self, saved: Any, now: Any, key: str) -> bool:
        """`max_model_len` varies with the pool's size, so it counts only if the user asks for a lower one."""
        if key != "model" or not isinstance(saved, dict) or not isinstance(saved.get("max_model_len"), int):
            return bool(saved == now)
        lowered = self._asked_len is not None and self._asked_len < saved["max_model_len"]
        return saved.get("fingerprint") == now["fingerprint"] and not lowered

    def _check_resumable(self) -> bool:
        """Whether there is output to resume. Raises if it belongs to another job."""
        if not self._has_output():
            return False
        self._progress.seek(0)
        match saved := _loads(self._progress.readline(MAX_LINE_CHARS)):
            case {"version": int(version)} if version > PROGRESS_VERSION:
                raise InvalidConfig(f"{self._progress_path} is from a newer jkv (format {version}); upgrade")
            case {"version": int()}:
                changed = [
                    _CHANGES[key]
                    for key, value in self._identity.items()
                    if not self._unchanged(saved.get(key), value, key)
                ]
                problem = changed and f"{' and '.join(changed)} changed since it was begun"
            case _:
                problem = f"{self._progress_path.name} is damaged"
        if problem:
            raise InvalidConfig(f"cannot resume {self.target}: {problem}; delete it or name another output")
        return True

    def _repair_output(self) -> None:
        """Truncates the output if the rows to drop are all at its end, and otherwise rewrites it."""
        size = end = 0  # of the rows to keep
        with self.target.open("rb") as file:
            for offset, text in _lines(file):
                if text.endswith(b"\n") and self._mark_done(_loads(text), offset):
                    self._index.execute("INSERT INTO kept VALUES (?)", (offset,))
                    size, end = size + len(text), offset + len(text)
        if size == end:
            os.truncate(self.target, end)
            self._rewrite_path.unlink(missing_ok=True)
            return
        with self.target.open("rb") as file, self._rewrite_path.open("wb") as rewritten:
            shutil.copymode(self.target, self._rewrite_path)
            for (offset,) in self._index.execute("SELECT offset FROM kept ORDER BY offset"):
                file.seek(offset)
                rewritten.write(file.readline())
            _sync(rewritten)
        self._rewrite_path.replace(self.target)

    def _mark_done(self, output: Any, offset: int) -> bool:
        """Marks the input line that an output row answers. False if the row is damaged or retryable."""
        match output:
            case None | {"error": {"retryable": True}}:
                return False
            case {"line": int(line), "error": {"retryable": False}} if 0 < line < 2**63:
                where, key = "?", str(line)
            case {"custom_id": id, "response": dict(), "error": None} | {"id": id, "outputs": list()}:
                where, key = "(SELECT line FROM ids WHERE id = ?)", json.dumps(id)
            case _:
                where, key = "?", ""
        if not self._index.execute(
            f"UPDATE rows SET done = 1 WHERE line = {where} AND NOT done", [key]
        ).rowcount:
            raise InvalidConfig(
                f"cannot resume {self.target}: this job did not write the row at byte {offset}"
            )
        self._count(output.get("error"))
        return True


def _digest(line: Line) -> bytes:
    return hashlib.blake2b(f"{line.number} {line.text}".encode(), digest_size=12).digest()


def _loads(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    offset = 0
    for text in file:
        yield offset, text
        offset += len(text)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
