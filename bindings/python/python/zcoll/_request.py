"""Calls that go on in the background."""

import asyncio
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ._call import Call
from ._listeners import listeners
from ._zcoll import Error, Task


class Request:
    """A call that goes on in the background. Leave its arrays alone until it has finished.

    `wait()` and `await request` give what the blocking call returns. A request that is dropped still finishes.
    """

    __slots__ = ("__weakref__", "_call", "_callbacks", "_error", "_lock", "_pending", "_result", "_tasks")

    def __init__(self, call: Call) -> None:
        self._pending: list[Task] = []
        self._call, self._lock = call, threading.RLock()
        self._callbacks: list[Callable[[], object]] | None = None
        self._error: Exception | None = None
        self._result: Any = None
        self._tasks = [Task(call.core, part) for part in call.parts]

    def start(self) -> "Request":
        """Runs the call again, on what its arrays hold now. It returns the request."""
        with self._lock:
            if self._pending:
                raise ValueError("the request is running; wait for it before starting it again")
            for step in self._call.before:
                step()
            self._error = None
            for task in self._tasks:
                task.start()
                self._pending.append(task)
        return self

    def wait(self, timeout: float | None = None) -> Any:
        """Returns the call's result. After `timeout` seconds it raises TimeoutError, and the call goes on."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self._advance(lambda task: task.wait(None if deadline is None else max(deadline - time.monotonic(), 0))):
            raise TimeoutError(f"the call has not finished after {timeout} s; it goes on, and can be waited for again")
        if self._error is not None:
            raise self._error
        return self._result

    def test(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._advance(lambda task: task.wait(0))

    @property
    def is_running(self) -> bool:
        """Whether it has been started, and no thread has yet seen it finish. Unlike `test`, it does none of the work."""
        return bool(self._pending)

    def future(self) -> "Future[Any]":
        """A future of `concurrent.futures`, which is completed in the background. Cancelling it leaves the call."""
        future: Future[Any] = Future()

        def complete() -> None:
            if future.set_running_or_notify_cancel():
                future.set_result(self._result) if self._error is None else future.set_exception(self._error)

        self.when_done(complete)
        return future

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self.future()).__await__()

    def when_done(self, callback: Callable[[], object]) -> None:
        """Calls it when the call has finished, on whichever thread sees that. It must not raise."""
        with self._lock:
            if self._pending:
                if self._callbacks is None:
                    self._callbacks = []
                    listeners.add(id(self), self._look)
                self._callbacks.append(callback)
                return
        callback()

    def _look(self) -> None:
        self._advance(lambda task: task.watch(listeners.bell, id(self)))

    def _advance(self, wait: Callable[[Task], bool]) -> bool:
        """Returns whether the call has finished. A listener and any number of the program's threads may be here."""
        while pending := self._pending[:1]:
            if not wait(pending[0]):
                return False
            for callback in self._settle():
                callback()
        return True

    def _settle(self) -> list[Callable[[], object]]:
        """Takes the first task's outcome, unless another thread has. After the last, it returns the callbacks."""
        with self._lock:
            try:
                if not self._pending or (received := self._pending[0].take()) is None:
                    return []
                if len(self._pending) == 1 and self._error is None:
                    self._result = self._call.finish(received)
            except Exception as error:  # noqa: BLE001 (wait raises it)
                self._error = self._error or error
            del self._pending[0]
            if self._pending:
                return []
            callbacks, self._callbacks = self._callbacks, None
            if callbacks is not None:
                listeners.remove(id(self))
            return callbacks or []

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._pending and not is_finalizing():
            self.when_done(lambda: None)


def wait_all(requests: Iterable[Request]) -> list[Any]:
    """Waits for every request, even if one fails, and returns their results."""
    every = list(requests)
    for request in every:
        with suppress(Error, ValueError):
            request.wait()
    return [request.wait() for request in every]


def wait_any(requests: Sequence[Request]) -> tuple[int, Any]:
    """The index and the result of a request that has finished. Take it out of the list before the next call."""
    if not requests:
        raise ValueError("there is no request to wait for; give at least one")
    first = next((index for index, request in enumerate(requests) if request.test()), None)
    if first is None:
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index, request in enumerate(requests):
            request.when_done(partial(finished.put, index))
        first = finished.get()
    return first, requests[first].wait()
