"""Give freed memory back to the system."""

import ctypes
import platform


def trim() -> None:
    """glibc keeps the gaps that activations leave in its heap, but maps large tables outside it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
