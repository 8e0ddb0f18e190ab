"""Has each grammar tried in a worker process, and remembers the verdicts."""

import contextlib
import hashlib
import itertools
import os
import queue
import subprocess
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe

from jkv.errors import Error, InvalidRequest, Overloaded, Unavailable
from jkv.processes import start_module
from jkv.text.grammar.compiler import Vocabulary
from jkv.text.tokenizer import Tokenizer

TRIAL_SECONDS = 5
TRIAL_BYTES = 256 * 2**20

_MAX_VERDICTS = 4096
_Outbox = queue.SimpleQueue[tuple[int, str, str | None] | None]  # messages for the worker; None ends it

Verdict = int | Error
"""The bytes that a compiled grammar takes, or why it cannot be used."""


def with_proof(grammar: str, verdict: Verdict) -> str:
    """What a request carries to the engine: the size, a space and the grammar. Raises a refusal."""
    if isinstance(verdict, Error):
        raise type(verdict)(*verdict.args)  # a copy, or the remembered one would collect tracebacks
    return f"{max(verdict, 0)} {grammar}"


@dataclass
class _Trial:
    ticket: int
    key: bytes
    owner: str
    grammar: str
    verdict: Future[Verdict] = field(default_factory=Future)
    waiters: int = 0
    retried: bool = False


class Prover:
    """Thread-safe. The worker starts with the first grammar, and again if it dies."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._model = tokenizer, vocab_size, eos_token_ids
        # Reentrant, because the garbage collector may drop a waiting call or close the prover at any point.
        self._lock = threading.RLock()
        self._verdicts: OrderedDict[bytes, Future[Verdict]] = OrderedDict()
        self._trials: dict[bytes, _Trial] = {}
        self._tickets = itertools.count()
        self._outbox: _Outbox | None = None
        self._closed = False

    def prove(self, grammar: str) -> str:
        """The grammar as an engine takes it. It blocks while the trial runs."""
        with self.trying(grammar) as verdict:
            return with_proof(grammar, verdict.result())

    @contextlib.contextmanager
    def trying(self, grammar: str, owner: str = "") -> Iterator[Future[Verdict]]:
        """Never blocks. Callers share one grammar's trial, which stops when the last of them leaves."""
        key, trial = hashlib.sha256(grammar.encode()).digest(), None
        with self._lock:
            if self._closed:
                raise Unavailable("the engine is closed")
            if verdict := self._verdicts.get(key):
                self._verdicts.move_to_end(key)
            else:
                if not (trial := self._trials.get(key)):
                    trial = self._trials[key] = _Trial(next(self._tickets), key, owner, grammar)
                    trial.verdict.set_running_or_notify_cancel()  # so that no waiter can cancel it for all
                    self._submit(trial)
                trial.waiters += 1
                verdict = trial.verdict
        try:
            yield verdict
        finally:
            if trial:
                self._leave(trial)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._outbox:
                self._outbox.put(None)
            for trial in list(self._trials.values()):
                self._settle(trial, Unavailable("the engine is closed"))

    def _submit(self, trial: _Trial) -> None:
        if not self._outbox:
            self._outbox = outbox = _Outbox()
            threading.Thread(target=self._run_worker, args=[outbox], name="jkv-prover", daemon=True).start()
        self._outbox.put((trial.ticket, trial.owner, trial.grammar))

    def _leave(self, trial: _Trial) -> None:
        with self._lock:
            trial.waiters -= 1
            if not trial.waiters and self._trials.get(trial.key) is trial:
                del self._trials[trial.key]
                if self._outbox:
                    self._outbox.put((trial.ticket, trial.owner, None))

    def _settle(self, trial: _Trial, verdict: Verdict) -> None:
        self._trials.pop(trial.key, None)
        if isinstance(verdict, int | InvalidRequest):
            self._verdicts[trial.key] = trial.verdict
            if len(self._verdicts) > _MAX_VERDICTS:
                self._verdicts.popitem(last=False)
        trial.verdict.set_result(verdict)

    def _run_worker(self, outbox: _Outbox) -> None:
        """One worker's life. This thread writes to it and another reads, so that no caller has to."""
        failure: Error = Overloaded("the process that tries constraints died; see the log")
        try:
            with _worker() as link:
                link.send((os.getpid(), TRIAL_SECONDS, TRIAL_BYTES))
                link.send(Vocabulary.of(*self._model))
                threading.Thread(target=self._read, args=[os.dup(link.fileno()), outbox], daemon=True).start()
                while message := outbox.get():
                    link.send(message)
        except Error as error:
            failure = error
        except OSError as error:
            failure = Overloaded(f"the process that tries constraints failed: {error}")
        finally:
            with self._lock:
                self._outbox = None
                for trial in list(self._trials.values()):
                    if failure.retryable and not trial.retried:
                        trial.retried = True
                        self._submit(trial)
                    else:
                        self._settle(trial, failure)

    def _read(self, descriptor: int, outbox: _Outbox) -> None:
        with Connection(descriptor) as link, contextlib.suppress(EOFError, OSError):
            while True:
                ticket, verdict = link.recv()
                with self._lock:
                    for trial in [trial for trial in list(self._trials.values()) if trial.ticket == ticket]:
                        self._settle(trial, verdict)
        outbox.put(None)


@contextlib.contextmanager
def _worker() -> Iterator[Connection]:
    """A fresh interpreter. multiprocessing would run the user's script again, and fails in a daemon."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            process = start_module(
                "jkv.text.grammar.worker",
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Ctrl-C is for the parent to handle. In a new session, Linux would ignore its niceness.
                process_group=0,
            )
        try:
            yield ours
        finally:
            process.kill()
            process.wait()
