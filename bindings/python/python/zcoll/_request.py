"""Calls that go on in the background."""

import asyncio
import queue
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ._zcoll import Error, Task


class Request(Task):
    """A call that goes on in the background. Leave its arrays alone until it has finished.

    `wait()` and `await request` give what the blocking call returns. A request that is dropped still finishes.
    """

    __slots__ = ()

    def future(self) -> "Future[Any]":
        """A future of `concurrent.futures`, which is completed in the background. Cancelling it leaves the call."""
        future: Future[Any] = Future()

        def complete() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    result = self._outcome()
                except Exception as error:  # noqa: BLE001 (the future raises it)
                    future.set_exception(error)
                else:
                    future.set_result(result)

        self.when_done(complete)
        return future

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self.future()).__await__()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.is_running and not is_finalizing():
            self.when_done(lambda: None)


def wait_all(requests: Iterable[Request]) -> list[Any]:
    """Waits for every request, even if one fails, and returns their results."""
    every = list(requests)
    try:
        return list(map(Task.wait, every))
    except (Error, ValueError):
        for request in every:
            with suppress(Error, ValueError):
                request.wait()
        raise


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
