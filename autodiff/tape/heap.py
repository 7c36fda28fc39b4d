"""Keeping large freed buffers in the process, since page faults on fresh ones cost more than the arithmetic."""

import functools

import numpy as np

_LARGEST_LEARNT = 2**25 - 2**16


@functools.cache
def reuse_large_buffers() -> None:
    """glibc maps and unmaps every large block until it has seen one of that size freed. So show it one, untouched."""
    np.empty(_LARGEST_LEARNT, np.uint8)
