"""The order in which a group's collectives run.

Nearly all go straight to the library, which runs them in turn. One that has several steps, or a timeout of its own,
needs the communicator to itself. A thread sees it through, and the calls that follow wait in its queue.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress

from .._call import Call
from .._listeners import listeners
from .._request import Request
from .._zcoll import Core, Error

_GLANCE = 0.01


class Queued:
    """A call that the thread has, with the methods of a request."""

    def __init__(self, steps: Iterable[Call], limit: float) -> None:
        self.steps, self.limit = steps, limit
        self.outcome: Future[None] = Future()

    def wait(self, timeout: float | None = None) -> None:
        try:
            self.outcome.result(timeout)
        except FutureTimeout:
            raise TimeoutError from None

    def test(self) -> bool:
        return self.outcome.done()

    def when_done(self, callback: Callable[[], object]) -> None:
        """A listener calls it, since it may wait for a call that is further back in the queue."""

        def once() -> None:
            listeners.remove(id(once))
            callback()

        self.outcome.add_done_callback(lambda _: listeners.add(id(once), once))


def _see_finished(request: Request) -> None:
    """Waits without running the request's callbacks, which may themselves wait for the queue."""
    finished = threading.Event()
    request.when_done(finished.set)
    while request.is_running:
        finished.wait(_GLANCE)


class Order:
    def __init__(self, core: Core, limit: float) -> None:
        self.core, self.limit, self.count = core, limit, 0
        core.set_timeout(limit)
        self._in_core, self._changing = threading.RLock(), threading.Lock()
        self._started: weakref.WeakSet[Request] = weakref.WeakSet()
        self._queue: deque[Queued] = deque()

    def set_limit(self, limit: float) -> None:
        self.limit = limit
        with self._in_core:
            self.core.set_timeout(limit)

    def running(self) -> list[Request]:
        with self._changing:
            return [request for request in self._started if request.is_running]

    def run(self, call: Call, limit: float | None) -> None:
        if self._queue or limit not in (None, self.limit):
            return self.queue([call], limit).wait()
        with self._in_core:
            self.count += 1
            for part in call.parts:
                self.core.run(part)
        for step in call.after:
            step()

    def start(self, call: Call, limit: float | None) -> Request | Queued:
        """It waits for no other rank, and so for no thread that is in a call."""
        if self._queue or limit not in (None, self.limit) or not self._in_core.acquire(blocking=False):
            return self.queue([call], limit)
        try:
            self.count += 1
            request = call.request().start()
        finally:
            self._in_core.release()
        with self._changing:
            self._started.add(request)
        return request

    def queue(self, steps: Iterable[Call], limit: float | None) -> Queued:
        """Each step is asked for when the one before has finished."""
        queued = Queued(steps, limit or self.limit)
        with self._changing:
            self.count += 1
            self._queue.append(queued)
            if len(self._queue) == 1:
                threading.Thread(target=self._serve, name="zcoll", daemon=True).start()
        return queued

    def finish(self) -> None:
        """Sees every call through, since the other ranks count on this one's part in it."""
        wait([queued.outcome for queued in self._queue.copy()])
        for request in self.running():
            with suppress(Error, ValueError):
                request.wait()

    def _serve(self) -> None:
        for request in self.running():
            _see_finished(request)
        has_more = True
        while has_more:
            queued, failure = self._queue[0], None
            try:
                self._run_alone(queued)
            except Exception as error:  # noqa: BLE001 (wait raises it)
                failure = error
            with self._changing:
                self._queue.popleft()
                has_more = bool(self._queue)
            queued.outcome.set_result(None) if failure is None else queued.outcome.set_exception(failure)

    def _run_alone(self, queued: Queued) -> None:
        try:
            for call in queued.steps:
                with self._in_core:
                    self.core.set_timeout(queued.limit)
                    request = call.request().start()
                request.wait()
        finally:
            self.set_limit(self.limit)
