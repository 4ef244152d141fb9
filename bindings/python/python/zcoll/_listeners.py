"""Threads that finish requests for which nobody waits, and run what is to follow them."""

import atexit
import os
import threading
import traceback
from collections.abc import Callable

from ._zcoll import Bell

_PATIENCE_AT_EXIT = 5.0


class Listeners:
    """A callback may wait for another request, so a thread that takes one leaves another thread listening."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)
        atexit.register(self._stop)

    def reset(self) -> None:
        self.bell = Bell()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self._threads = self._busy = 0
        self._is_stopping = False

    def add(self, number: int, look: Callable[[], None]) -> None:
        """Calls `look` soon, and then whenever the bell rings with the number."""
        self._callbacks[number] = look
        self._ensure_one_idle()
        self.bell.ring(number)

    def remove(self, number: int) -> None:
        self._callbacks.pop(number, None)

    def _ensure_one_idle(self) -> None:
        with self._changed:
            if self._threads == self._busy and not self._is_stopping:
                self._threads += 1
                threading.Thread(target=self._listen, name="zcoll", daemon=True).start()

    def _listen(self) -> None:
        while True:
            number = self.bell.wait()
            with self._changed:
                if self._is_stopping:
                    return
                self._busy += 1
            self._ensure_one_idle()
            self._look(number)
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def _look(self, number: int) -> None:
        try:
            self._callbacks.get(number, lambda: None)()
        except Exception:  # noqa: BLE001 (the thread serves other requests too)
            traceback.print_exc()

    def _stop(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        with self._changed:
            self._is_stopping = True
            self._changed.wait_for(lambda: not self._busy, _PATIENCE_AT_EXIT)


listeners = Listeners()
