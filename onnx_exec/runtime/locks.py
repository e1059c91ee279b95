"""A lock that Ctrl-C cannot leave held."""

import contextlib
from _thread import RLock


class Lock(RLock):  # type: ignore[misc]
    """Python 3.14 can raise KeyboardInterrupt after a built-in `__enter__` and before the block's cleanup."""

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            # The interrupt may have come while another thread still held it.
            with contextlib.suppress(RuntimeError):
                self.release()
            raise
