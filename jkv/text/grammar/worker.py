"""The process that runs trials. It holds one vocabulary, and forks a child with limits for each grammar.

In come the settings, the vocabulary, and then `(ticket, grammar)`, where a grammar of None calls a trial off.
Out go `(ticket, verdict)`, which is the grammar's size in bytes or an error.
"""

import contextlib
import ctypes
import mmap
import os
import pickle
import resource
import signal
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, NoReturn

from llguidance import LLTokenizer

from jkv.errors import Error, InvalidRequest, Overloaded
from jkv.text.grammar import trial
from jkv.text.grammar.compiler import Vocabulary

_PR_SET_PDEATHSIG = 1
_QUICK_SECONDS = 0.25


@dataclass
class _Lane:
    """Trials with one limit on CPU time. One that outlasts the quick lane starts over in the slow one."""

    seconds: float
    width: int
    niceness: int
    waiting: dict[int, str] = field(default_factory=dict)


class _Child(NamedTuple):
    pid: int
    ticket: int
    grammar: str
    lane: _Lane


class _Worker:
    def __init__(self, link: Connection) -> None:
        self._link = link
        self._parent, seconds, self._bytes = link.recv()
        self._quick, self._slow = _Lane(min(_QUICK_SECONDS, seconds), 4, 0), _Lane(seconds, 2, 10)
        self._children: dict[int, _Child] = {}  # by the pipe that brings the verdict
        vocabulary: Vocabulary = link.recv()
        # Which tokens spell a forced text makes no difference to a trial, so it needs no tokenizer.
        self._trie: LLTokenizer = vocabulary.trie(lambda text: self._trie.greedy_tokenize(text))

    def serve(self) -> None:
        # The link alone would not do: a fork of the parent keeps it open.
        while os.getppid() == self._parent:
            for ready in wait([self._link, *self._children], timeout=1):
                if isinstance(ready, int):
                    self._collect(ready)
                else:
                    self._obey(*self._link.recv())
            for lane in (self._quick, self._slow):
                while lane.waiting and sum(c.lane is lane for c in self._children.values()) < lane.width:
                    ticket = next(iter(lane.waiting))
                    self._fork(ticket, lane.waiting.pop(ticket), lane)

    def _obey(self, ticket: int, grammar: str | None) -> None:
        if grammar is not None:
            self._quick.waiting[ticket] = grammar
            return
        self._quick.waiting.pop(ticket, None)
        self._slow.waiting.pop(ticket, None)
        for pipe, child in self._children.items():
            if child.ticket == ticket:
                os.kill(child.pid, signal.SIGKILL)
                self._children[pipe] = child._replace(lane=self._slow)  # so that it never starts over

    def _fork(self, ticket: int, grammar: str, lane: _Lane) -> None:
        worker, (ours, theirs) = os.getpid(), os.pipe()
        if not (pid := os.fork()):
            self._try(grammar, lane, worker, theirs)
        os.close(theirs)
        self._children[ours] = _Child(pid, ticket, grammar, lane)

    def _try(self, grammar: str, lane: _Lane, worker: int, pipe: int) -> NoReturn:
        try:
            self._link.close()
            verdict: int | Error
            try:
                _confine(worker, lane, self._bytes)
                verdict = trial.run(self._trie, grammar)
            except InvalidRequest as error:
                verdict = error
            except MemoryError:
                os.abort()  # as llguidance does
            except Exception as error:
                verdict = Overloaded(f"the constraint could not be tried: {type(error).__name__}: {error}")
            os.write(pipe, pickle.dumps(verdict))
            os._exit(0)
        finally:
            os._exit(1)

    def _collect(self, pipe: int) -> None:
        child, data = self._children.pop(pipe), os.read(pipe, 2**16)
        os.close(pipe)
        if data:
            self._link.send((child.ticket, pickle.loads(data)))
        status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        if data:
            return
        if status == -signal.SIGPROF and child.lane is self._quick:
            self._slow.waiting[child.ticket] = child.grammar
        else:
            self._link.send((child.ticket, self._cause_of_death(child.grammar.split(" ", 1)[0], status)))

    def _cause_of_death(self, kind: str, status: int) -> Error:
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return Overloaded("the constraint's trial was killed from outside; memory may have run out")
        too_deep = "it is nested too deeply, for example by a long chain of $ref"
        causes: dict[int, str] = {
            signal.SIGPROF: f"it takes over {self._slow.seconds:g} s to compile and follow",
            signal.SIGABRT: f"it takes over {self._bytes // 2**20} MiB of memory",
            signal.SIGSEGV: too_deep,
            signal.SIGBUS: too_deep,
        }
        cause = causes.get(-status, f"it crashed the grammar compiler, with status {status}")
        return InvalidRequest(f"{kind} cannot be used: {cause}")


def _confine(worker: int, lane: _Lane, memory: int) -> None:
    """Makes this process end with the worker, or when it takes too much time or memory."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != worker:
        os._exit(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash here is an answer, and does not belong in the log
    os.nice(lane.niceness)
    pages = Path("/proc/self/statm").read_bytes().split()
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_DATA: int(pages[5]) * mmap.PAGESIZE + memory,
        # Some sandboxes enforce only this one, which also counts what malloc merely reserves.
        resource.RLIMIT_AS: int(pages[0]) * mmap.PAGESIZE + memory + 2**29,
    }
    for name, limit in limits.items():
        with contextlib.suppress(ValueError):  # the limit in force is lower
            resource.setrlimit(name, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.setitimer(signal.ITIMER_PROF, lane.seconds)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the parent ignores it, children leave no status
    with contextlib.suppress(EOFError, ConnectionError):  # the parent hung up
        _Worker(Connection(int(sys.argv[1]))).serve()
