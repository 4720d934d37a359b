"""Giving freed CPU memory back to the system."""

import ctypes
import platform


def release_free_memory() -> None:
    """Pages settle on glibc's heap between a prompt's temporaries, and it would keep the holes resident."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
