"""The process that runs trials. It holds one vocabulary, and tries grammars in forked children with limits.

In come the settings, the vocabulary, and then `(ticket, owner, grammar)`, where a grammar of None calls a
trial off. Out go `(ticket, verdict)`, which is the grammar's size in bytes or an error.
"""

import contextlib
import mmap
import os
import resource
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple

from llguidance import LLTokenizer

from jkv.errors import Error, InvalidRequest, Overloaded
from jkv.processes import end_with_parent
from jkv.text.grammar import trial
from jkv.text.grammar.compiler import Vocabulary

_QUICK_SECONDS = 0.25
_EACH_OWNER = 2  # trials in one lane, so that one caller's slow grammars leave room for the others'
# A trial that outlasts the usual ones is made nicer, so that it leaves them and the engine the cores.
_USUAL_SECONDS, _NICER = 0.03, 9
_SMALL_BYTES = 2 * 2**20


@dataclass
class _Lane:
    """Trials with one limit on CPU time. One that outlasts the quick lane starts over in the slow one."""

    seconds: float
    width: int
    niceness: int
    waiting: dict[int, tuple[str, str]] = field(default_factory=dict)  # each ticket's owner and grammar
    idle: list[tuple[int, Connection]] = field(default_factory=list)  # each child's id and pipe


class _Child(NamedTuple):
    pid: int
    ticket: int
    owner: str
    grammar: str
    lane: _Lane


class _Worker:
    def __init__(self, link: Connection) -> None:
        self._link = link
        self._parent, seconds, self._bytes = link.recv()
        self._quick, self._slow = _Lane(min(_QUICK_SECONDS, seconds), 6, 0), _Lane(seconds, 3, 10)
        self._children: dict[Connection, _Child] = {}  # those at work, by their pipes
        self._usual_until: dict[Connection, float] = {}  # of the quick ones that have not been made nicer
        vocabulary: Vocabulary = link.recv()
        # Which tokens spell a forced text makes no difference to a trial, so it needs no tokenizer.
        self._trie: LLTokenizer = vocabulary.trie(lambda text: self._trie.greedy_tokenize(text))

    def serve(self) -> None:
        # The link alone would not do: a fork of the parent keeps it open.
        while os.getppid() == self._parent:
            ready = wait(
                [self._link, *self._children], timeout=_USUAL_SECONDS / 3 if self._usual_until else 1
            )
            for pipe in [pipe for pipe in self._children if pipe in ready]:
                self._collect(pipe)
            if self._link in ready:
                self._obey(*self._link.recv())
            for lane in (self._quick, self._slow):
                self._fill(lane)
            for pipe, deadline in list(self._usual_until.items()):
                if time.monotonic() > deadline:
                    del self._usual_until[pipe]
                    os.setpriority(os.PRIO_PROCESS, self._children[pipe].pid, os.nice(0) + _NICER)

    def _fill(self, lane: _Lane) -> None:
        """Starts the oldest trials of the owners that have the fewest running."""
        running = Counter(child.owner for child in self._children.values() if child.lane is lane)
        while lane.waiting and running.total() < lane.width:
            ticket, (owner, grammar) = min(lane.waiting.items(), key=lambda item: running[item[1][0]])
            if running[owner] >= _EACH_OWNER:
                return
            del lane.waiting[ticket]
            running[owner] += 1
            self._start(ticket, owner, grammar, lane)

    def _obey(self, ticket: int, owner: str, grammar: str | None) -> None:
        if grammar is not None:
            self._quick.waiting[ticket] = owner, grammar
            return
        self._quick.waiting.pop(ticket, None)
        self._slow.waiting.pop(ticket, None)
        for pipe, child in list(self._children.items()):
            if child.ticket == ticket:
                os.kill(child.pid, signal.SIGKILL)
                del self._children[pipe]
                self._usual_until.pop(pipe, None)
                _reap(child.pid, pipe)

    def _start(self, ticket: int, owner: str, grammar: str, lane: _Lane) -> None:
        while lane.idle and lane.idle[-1][1].poll():  # an idle child sends nothing, so this one was killed
            _reap(*lane.idle.pop())
        pid, pipe = lane.idle.pop() if lane.idle else self._fork(lane)
        self._children[pipe] = _Child(pid, ticket, owner, grammar, lane)
        if lane is self._quick:
            self._usual_until[pipe] = time.monotonic() + _USUAL_SECONDS
        with contextlib.suppress(OSError):  # `_collect` notices a child that is gone
            pipe.send(grammar)

    def _fork(self, lane: _Lane) -> tuple[int, Connection]:
        worker, (ours, theirs) = os.getpid(), Pipe()
        if not (pid := os.fork()):
            try:
                self._link.close()
                _confine(worker, lane, self._bytes)
                self._try_each(theirs, lane)
            finally:
                os._exit(1)
        theirs.close()
        return pid, ours

    def _try_each(self, pipe: Connection, lane: _Lane) -> None:
        """A child's life. A fork costs more than a usual trial, so one that is still small takes another."""
        at_birth = trial.resident_bytes()
        while True:
            grammar = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, lane.seconds)
            verdict: int | Error
            try:
                # Memory that earlier trials freed is used again, so growth counts from the child's birth.
                verdict = trial.run(self._trie, grammar) - at_birth
            except InvalidRequest as error:
                verdict = error
            except MemoryError:
                os.abort()  # as llguidance does
            except Exception as error:
                verdict = Overloaded(f"the constraint could not be tried: {type(error).__name__}: {error}")
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send((verdict, trial.resident_bytes() - at_birth < _SMALL_BYTES))

    def _collect(self, pipe: Connection) -> None:
        child, was_usual = self._children.pop(pipe), self._usual_until.pop(pipe, None)
        try:
            verdict, is_small = pipe.recv()
        except (EOFError, OSError):
            status = _reap(child.pid, pipe)
            if status == -signal.SIGPROF and child.lane is self._quick:
                self._slow.waiting[child.ticket] = child.owner, child.grammar
            else:
                self._link.send((child.ticket, self._cause_of_death(child.grammar.split(" ", 1)[0], status)))
            return
        self._link.send((child.ticket, verdict))
        if is_small and was_usual:
            child.lane.idle.append((child.pid, pipe))
        else:
            os.kill(child.pid, signal.SIGKILL)
            _reap(child.pid, pipe)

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


def _reap(pid: int, pipe: Connection) -> int:
    """A child's exit status, or minus the signal that ended it."""
    pipe.close()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _confine(worker: int, lane: _Lane, memory: int) -> None:
    """Makes this process end with the worker, or when it takes too much memory or its timer runs out."""
    end_with_parent()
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


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the parent ignores it, children leave no status
    with contextlib.suppress(EOFError, ConnectionError):  # the parent hung up
        _Worker(Connection(int(sys.argv[1]))).serve()
