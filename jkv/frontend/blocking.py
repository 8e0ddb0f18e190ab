"""Derives the methods of `LLM` and `Client` from their async forms, so that each is written once."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


class BlockingWrapper(ABC, Generic[A]):
    """Holds an object with async methods, and waits for them on the caller's behalf."""

    _async: A

    @abstractmethod
    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine to its end, and returns its value."""


def blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingWrapper[A], P], T]:
    """A method for a `BlockingWrapper`, with the async method's name, signature and docstring."""

    @functools.wraps(method)
    def wait(self: BlockingWrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._wait(method(self._async, *args, **kwargs))

    return wait
