"""Keeps track of which rows of a batch job are done. One JSONL file is the only record of that.

It is the output itself, or OUT.journal if the output is a table.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NoReturn, Self

from jkv.batch.destination import Destination, has_content, rename, sync
from jkv.batch.index import Digests, Index
from jkv.batch.outputs import answered_id, decode, encode, relabelled
from jkv.batch.progress import Progress
from jkv.batch.rows import Json
from jkv.batch.summary import Tally
from jkv.errors import InvalidConfig

log = logging.getLogger(__name__)

_SETTINGS = {
    "sampling": "the sampling flags",
    "template": "--template",
    "system": "--system",
    "id_column": "--id-column",
    "keep": "--keep",
    "format": "the output's format",
}


class Journal:
    """Call `check_model` and `resume`, in either order, before `append`.

    The constructor takes the lock, and completes a change of input that was interrupted.
    """

    def __init__(self, index: Index, to: Destination, settings: Json, *, changed_input: bool = False) -> None:
        """`settings` has those keys of `_SETTINGS` that are set."""
        self._index, self._to, self._changed_input = index, to, changed_input
        self._identity = {"input": index.digest} | json.loads(json.dumps(settings))
        self.tally = Tally()
        self._saved: Json | None = None  # None while there is nothing to resume
        self._output: BinaryIO | None = None
        self._size = 0  # of the record
        with contextlib.ExitStack() as self._stack:
            self._progress = self._stack.enter_context(contextlib.closing(Progress(to)))
            if has_content(to.record):
                self._saved = self._progress.read() or self._refuse(f"{to.progress.name} is damaged")
                self._finish_change()
                self._check_settings()
            self._stack = self._stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def check_model(self, info: Json, asked_len: int | None = None) -> None:
        """`max_model_len` varies with the pool's size, so it counts only if the user asks for a lower one."""
        model = {name: info[name] for name in ("fingerprint", "max_model_len")}
        if self._saved:
            match self._saved.get("model"):
                case {"fingerprint": fingerprint, "max_model_len": int(length)}:
                    if fingerprint == model["fingerprint"] and (asked_len or length) >= length:
                        return
            self._start_again_or_refuse("the model or its options changed since it was begun")
        self._to.record.open("wb").close()
        self._size = 0
        self._progress.write_digests(self._index.digests(), self._index.digest)
        self._save(self._identity | {"model": model})

    def resume(self) -> None:
        """Reads the output of earlier runs, and removes half-written lines and retryable errors from it."""
        if self._saved:
            if self._saved["input"] != self._index.digest:
                self._keep_unchanged_rows(self._saved["input"])
            elif self._progress.digests_header().get("input") != self._index.digest:
                self._progress.write_digests(self._index.digests(), self._index.digest)
            self._repair()
        self._output = self._stack.enter_context(self._to.record.open("ab"))
        self._stack.callback(sync, self._output)
        self._size = self._output.tell()

    def append(self, line: int, output: Json) -> None:
        """Writes the output of the input's row `line`, unless it has one."""
        assert self._output and self._saved
        if self._index.mark_done(line, self._size):
            self._size += self._output.write(encode(output))
            self._output.flush()
            self.tally.add(output, resumed=False)

    def in_input_order(self) -> Iterator[Json]:
        return map(decode, self._lines_at(self._index.offsets(in_input_order=True)))

    def note_table_written(self) -> None:
        assert self._saved
        self._save(self._saved | {"written": True})

    def _save(self, values: Json) -> None:
        self._saved = values
        self._progress.write(values)

    def _check_settings(self) -> None:
        assert self._saved
        saved, now = self._saved, self._identity
        if changed := [name for key, name in _SETTINGS.items() if saved.get(key) != now.get(key)]:
            self._start_again_or_refuse(f"{' and '.join(changed)} changed since it was begun")
        elif saved.get("input") != now["input"]:
            if not self._changed_input:
                cure = "to redo only the rows that differ, add --changed-input; "
                self._start_again_or_refuse("the input changed since it was begun", cure)
            elif self._earlier_digests(saved.get("input", "")) is None:
                self._refuse(
                    f"the input changed, and there is no {self._to.digests.name} to tell which rows did",
                    "one run on the earlier input writes it; ",
                )

    def _start_again_or_refuse(self, problem: str, cure: str = "") -> None:
        """A finished table that was deleted makes way for another job, as a deleted JSONL output does."""
        assert self._saved
        if self._output or self._to.target.exists() or not self._saved.get("written"):
            self._refuse(problem, cure)
        self._saved = None

    def _refuse(self, problem: str, cure: str = "") -> NoReturn:
        to = self._to
        files = " and ".join(path.name for path in dict.fromkeys([to.target, to.record]) if path.exists())
        raise InvalidConfig(
            f"cannot resume {to.target}: {problem}; {cure}"
            f"to start again, delete {files} or name another output"
        )

    def _repair(self) -> None:
        """Truncates the record if the rows to drop are all at its end, and otherwise rewrites it."""
        size = end = offset = 0  # `size` and `end` are of the rows to keep
        with self._to.record.open("rb") as file:
            for text in file:
                if self._mark_done(decode(text), offset):
                    size, end = size + len(text), offset + len(text)
                offset += len(text)
        if size == end:
            os.truncate(self._to.record, end)
            self._to.mending.unlink(missing_ok=True)
            return
        with self._to.replacing(self._to.record) as rewritten:
            rewritten.writelines(self._lines_at(self._index.offsets(in_input_order=False)))
        self._index.forget_done()
        self.tally = Tally()
        self._repair()  # to learn where the rows now are

    def _mark_done(self, output: Any, offset: int) -> bool:
        """Marks the input line that an output row answers. False if the row is damaged or retryable."""
        line: int | None
        match output:
            case None | {"error": {"retryable": True}}:
                return False
            case {"line": int(line), "error": {"retryable": False}} if 0 < line < 2**63:
                pass
            case _:
                line = self._index.line_of(answered_id(output))
        if self._index.mark_done(line, offset):
            with contextlib.suppress(LookupError, TypeError, AttributeError):  # if it was edited
                self.tally.add(output, resumed=True)
                return True
        raise InvalidConfig(
            f"cannot resume {self._to.record}: this job did not write the row at byte {offset}"
        )

    def _lines_at(self, offsets: Iterator[int]) -> Iterator[bytes]:
        with self._to.record.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                yield file.readline()

    # A changed input. Three files must change together, so the new record waits in OUT.mending. The
    # change takes effect when OUT.digests is replaced, and `_finish_change` does the rest, now or next time.

    def _earlier_digests(self, earlier_input: str) -> Digests | None:
        if self._progress.digests_header().get("input") == earlier_input:
            return self._progress.digests()
        return self._index.digests_of_start(earlier_input)

    def _keep_unchanged_rows(self, earlier_input: str) -> None:
        """Keeps each answer whose request is still in the input. Failed rows are all tried again."""
        self._index.compare_with(self._earlier_digests(earlier_input) or ())
        dropped = 0
        with self._to.record.open("rb") as file, self._to.replacing(self._to.mending) as rewritten:
            for output in map(decode, file):
                if (id := answered_id(output)) is None:
                    continue
                if row := self._index.take_match(id):
                    rewritten.write(encode(relabelled(output, row)))
                else:
                    dropped += 1
        if dropped:
            log.warning("dropping the answers of %d rows that were changed or removed", dropped)
        self._progress.write_digests(self._index.digests(), self._index.digest, replaces=earlier_input)
        self._finish_change()

    def _finish_change(self) -> None:
        assert self._saved
        header = self._progress.digests_header()
        if header.get("replaces") and header["replaces"] == self._saved.get("input"):
            if self._to.mending.exists():
                rename(self._to.mending, self._to.record)
            self._save(self._saved | {"input": header["input"], "written": False})
