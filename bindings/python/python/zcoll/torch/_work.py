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


def failure(error: Exception) -> dist.DistBackendError:
    """What PyTorch's programs catch, which is a RuntimeError."""
    return dist.DistBackendError(f"zcoll: {error}")


def seconds(timeout: timedelta) -> float | None:
    """PyTorch gives zero or less for a timeout that is not set."""
    return timeout.total_seconds() if timeout > timedelta() else None


class Work(dist.Work):
    def __init__(
        self, request: Request, tensors: list[Tensor], limit: float | None, abort: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._request, self._tensors, self._limit, self._abort = request, tensors, limit, abort
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        limit = seconds(timeout) or self._limit
        try:
            self._request.wait(limit)
        except TimeoutError:
            reason = f"a call timed out after {limit} s"
            # The caller is about to reuse the tensors, so the call must not go on.
            self._abort(reason)
            with suppress(Error, TimeoutError):
                self._request.wait(limit)
            raise failure(Error(reason)) from None
        except Error as error:
            raise failure(error) from error
        return True

    def succeeds_by(self, deadline: float) -> bool:
        try:
            self._request.wait(max(deadline - time.monotonic(), 0))
        except (TimeoutError, Error):
            return False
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

    def source_rank(self) -> int:
        self.wait()
        return int(self._request.wait()[0])

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            # Only an error that a callback raises is one to the C++ side, where DDP waits.
            gate: Future[None] = Future()
            request, tensors = self._request, self._tensors

            def outcome(_: object) -> list[Tensor]:
                try:
                    request.wait()
                except Error as error:
                    raise failure(error) from error
                return tensors

            self._future = gate.then(outcome)
            request.when_done(lambda: gate.set_result(None))
        return self._future
