"""An allgather through PyTorch's store, which is all that zcoll needs to start."""

import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_PAUSE = 0.002


class Meeting:
    """A store may hold the keys of an earlier attempt of the job, so the ranks first agree on a fresh prefix."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._others = store, rank, range(1, size)
        self._timeout, self._round = timeout, 0
        self._prefix = secrets.token_hex(16)
        if rank == 0:
            self._greet()
        else:
            self._store.set(f"zcoll/hello/{rank}", self._prefix)
            self._prefix = self._get(f"zcoll/answer/{self._prefix}").decode()
            self._store.set(f"{self._prefix}/here/{rank}", "")

    def _greet(self) -> None:
        """Answers each greeting, stale or not, until every rank has shown that it has the answer."""
        deadline, missing = time.monotonic() + self._timeout.total_seconds(), list(self._others)
        while missing := [rank for rank in missing if not self._store.check([f"{self._prefix}/here/{rank}"])]:
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"zcoll: ranks {missing} did not join the group within {self._timeout}")
            for rank in missing:
                if self._store.check([f"zcoll/hello/{rank}"]):
                    self._store.set(f"zcoll/answer/{self._store.get(f'zcoll/hello/{rank}').decode()}", self._prefix)
            time.sleep(_PAUSE)

    def _get(self, key: str) -> bytes:
        self._store.wait([key], self._timeout)
        return bytes(self._store.get(key))

    def allgather(self, own: bytes) -> bytes:
        self._round += 1
        key = f"{self._prefix}/{self._round}"
        if self._rank > 0:
            self._store.set(f"{key}/{self._rank}", own.hex())
            return bytes.fromhex(self._get(key).decode())
        joined = own.hex() + "".join(self._get(f"{key}/{rank}").decode() for rank in self._others)
        self._store.set(key, joined)
        return bytes.fromhex(joined)
