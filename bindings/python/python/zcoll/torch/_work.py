"""A running call, as PyTorch waits for it."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._request import Request
from .._zcoll import Error
from ._order import Queued


def failure(error: Exception) -> dist.DistBackendError:
    """What PyTorch's programs catch, which is a RuntimeError."""
    return dist.DistBackendError(f"zcoll: {error}")


def seconds(timeout: timedelta) -> float | None:
    """PyTorch gives zero or less for a timeout that is not set."""
    return timeout.total_seconds() if timeout > timedelta() else None


class Work(dist.Work):
    def __init__(self, request: Request | Queued, tensors: list[Tensor]) -> None:
        super().__init__()
        self._request, self._tensors = request, tensors
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        try:
            self._request.wait(seconds(timeout))
        except TimeoutError:
            raise failure(Error(f"the wait timed out after {timeout}; the call goes on, so wait again")) from None
        except Error as error:
            raise failure(error) from error
        return True

    def is_completed(self) -> bool:
        return self._request.test()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        try:
            if self.is_completed():
                self.wait()
        except (dist.DistBackendError, ValueError) as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Future[Any]:
        if self._future is None:
            # Only an error that a callback raises is one to the C++ side, where DDP waits.
            request, tensors = self._request, self._tensors
            # With its devices named, the future orders the work of callbacks with the streams of those that wait.
            gate: Future[None] = Future(devices=list({tensor.device for tensor in tensors if tensor.is_cuda}))

            def outcome(_: object) -> list[Tensor]:
                try:
                    request.wait()
                except Error as error:
                    raise failure(error) from error
                return tensors

            self._future = gate.then(outcome)
            request.when_done(lambda: gate.set_result(None))
        return self._future


class Message(Work):
    """A receive may be posted long before its message, so the group's timeout runs only while the program waits."""

    def __init__(self, request: Request, tensors: list[Tensor], limit: float, abort: Callable[[str], None]) -> None:
        super().__init__(request, tensors)
        self._message, self._limit, self._abort = request, limit, abort

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        if seconds(timeout) is None and not self.ends_by(time.monotonic() + self._limit):
            reason = f"a message timed out after {self._limit} s"
            # The caller is about to reuse the tensor, so the call must not go on.
            self._abort(reason)
            self.ends_by(time.monotonic() + self._limit)
            raise failure(Error(reason))
        return super().wait(timeout)

    def ends_by(self, deadline: float) -> bool:
        with suppress(TimeoutError, Error):
            self._message.wait(max(deadline - time.monotonic(), 0))
        return not self._message.is_running

    def source_rank(self) -> int:
        self.wait()
        return int(self._message.wait()[0])

    _source_rank = source_rank
