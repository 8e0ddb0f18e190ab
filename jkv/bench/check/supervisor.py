"""Runs the check's tasks in a worker, and replaces a worker that hangs or crashes.

Only one process may hold a TPU, so this one never starts JAX, and a worker is dead before the next starts.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jkv.bench.check import worker
from jkv.bench.check.task import CRASHED, HUNG, NOT_RUN, PASSED, Report, may_overlap
from jkv.errors import Error, InvalidConfig
from jkv.processes import start_module

VERSION = 1
PLANNER = "jkv.bench.check.plan:make_plan"
TOTAL_SECONDS = 455  # with the time to end the last worker, under eight minutes
_START_SECONDS = 90
_END_SECONDS = 15
_RESTARTS = 3  # tries in a row, since a driver may need a while to free the device
_ERROR_CHARS, _LOG_CHARS = 4000, 12000


class _Lost(Exception):
    """The worker gave no answer. The arguments are the status and the cause."""


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        # Drivers and kernels print to the file descriptors, and their last words must outlive a crash.
        self._log, self._read = tempfile.TemporaryFile(), 0  # noqa: SIM115
        with theirs:
            self._process = start_module(
                worker.__name__,
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
            )

    def ask(self, message: tuple, seconds: float) -> Any:
        try:
            self._connection.send(message)
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, OSError):
            raise _Lost(CRASHED, self._describe_end()) from None
        self._process.send_signal(worker.STACK_SIGNAL)  # the stack tells a slow compile from a stuck kernel
        time.sleep(0.5)
        raise _Lost(HUNG, f"no result after {seconds:.0f} s")

    def new_output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        data, self._read = os.pread(self._log.fileno(), size - self._read, self._read), size
        return _clip(data.decode(errors="replace"), _LOG_CHARS)

    def end(self) -> None:
        """A process that is stuck in a driver may outlast this. The next worker then fails to start."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_END_SECONDS)
        self._connection.close()
        self._log.close()

    def _describe_end(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "the process closed its connection"
        if status >= 0:
            return f"the process exited with status {status}"
        return f"the process died of signal {-status} ({signal.strsignal(-status)})"


class Supervisor:
    """`report` is whole at every moment, and so is its copy in `file`."""

    def __init__(self, model: str | None, file: Path, on_row: Callable[[Report], None]) -> None:
        self.report: Report = {"version": VERSION, "passed": False, "seconds": 0, "error": None, "tasks": []}
        self._model, self._file, self._on_row = model, file, on_row
        self._started = time.monotonic()
        self._worker: _Worker | None = None

    def run(self) -> None:
        """Raises only for a bad model or file, or if JAX cannot use the device."""
        if self._file.exists() and not self._file.is_file():
            raise InvalidConfig(f"--output {self._file} is not a plain file")
        self._save()
        try:
            facts, tasks = self._start_worker()
            rows = [row | {"status": NOT_RUN} for row, _ in tasks]
            self.report |= facts | {"tasks": rows}
            for row, (_, seconds) in zip(rows, tasks, strict=True):
                overlapped = row.get("overlaps") and may_overlap(self.report)
                result = self._run_task(row["name"], seconds)
                if overlapped and result["status"] in (HUNG, CRASHED):
                    row["overlapped_try"] = result
                    result = self._run_task(row["name"], seconds)
                row |= result
                if "limits" in row:  # where `jkv bench --limits` and the later tasks look
                    self.report["limits"] = row["limits"]
                if "seconds" in row:
                    self._on_row(row)
            self.report["passed"] = all(row["status"] == PASSED for row in rows) and may_overlap(self.report)
        except _Lost as lost:
            self.report["error"] = lost.args[1]
        except Error as error:
            self.report["error"] = str(error)
            raise
        finally:
            self._save()
            self._end_worker()

    def _run_task(self, name: str, limit: float) -> Report:
        self._save()
        if not self._time_left():
            return {"status": NOT_RUN}
        if not self._worker:
            self._restart_worker()
        assert self._worker
        started, seconds = time.monotonic(), min(limit, self._time_left())
        try:
            result = self._worker.ask((name, self.report), seconds)
        except _Lost as lost:
            result = dict(zip(("status", "error"), lost.args, strict=True))
        is_lost = result["status"] in (HUNG, CRASHED)
        if result["status"] == HUNG and seconds < limit:
            result = {"status": NOT_RUN, "error": "the check's time ran out during this task"}
        if "error" in result:
            result["error"] = _clip(result["error"], _ERROR_CHARS)
        result |= {"seconds": round(time.monotonic() - started, 2), "log": self._worker.new_output()}
        if is_lost:
            self._end_worker()
        return result

    def _start_worker(self) -> tuple[Report, list[tuple[Report, float]]]:
        self._worker = _Worker()
        try:
            answer = self._worker.ask((PLANNER, self._model), min(_START_SECONDS, self._time_left()))
        except _Lost as lost:
            raise _Lost(lost.args[0], f"the worker did not start: {lost.args[1]}") from None
        finally:
            self.report["start_log"] = self._worker.new_output()
        if isinstance(answer, Error):
            raise answer
        return answer

    def _restart_worker(self) -> None:
        for tries in range(1, _RESTARTS + 1):
            try:
                facts, _ = self._start_worker()
                if facts["device"] == self.report["device"]:
                    return
                cause = f"JAX now finds {facts['device']}"
            except (_Lost, Error) as error:
                cause = error.args[-1]
            self._end_worker()
            if self._time_left() <= tries:
                break
            time.sleep(tries)
        raise _Lost(CRASHED, f"the device could not be used again: {cause}")

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.end()
            self._worker = None

    def _time_left(self) -> float:
        return max(self._started + TOTAL_SECONDS - time.monotonic(), 0)

    def _save(self) -> None:
        self.report["seconds"] = round(time.monotonic() - self._started, 2)
        partial = self._file.with_name(f"{self._file.name}.partial")
        try:
            with partial.open("w") as stream:
                json.dump(self.report, stream, indent=2, allow_nan=False)
                stream.flush()
                os.fsync(stream.fileno())  # a bad kernel can take the machine down
            partial.replace(self._file)
        except OSError as error:
            raise InvalidConfig(f"cannot write {self._file}: {error.strerror}. Set --output") from None


def _clip(text: str, most: int) -> str:
    """Keeps both ends, since a compiler may put a whole program between the cause and the stack."""
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
