"""Computes a tensor's sketch exactly as the engine does.

A sketch is 128 sums of the elements with pseudo-random signs. The distance between two sketches
estimates the distance between their tensors.
"""

import numpy as np
from numpy.typing import NDArray

SIZE = 128
_BLOCKS_AT_ONCE = 1 << 13


def _words(first_block: int, blocks: int) -> NDArray[np.uint64]:
    """Three outputs of SplitMix64 for each block: two give its signs, and one rotates it."""
    x = np.arange(3 * first_block + 1, 3 * (first_block + blocks) + 1, dtype=np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))).reshape(blocks, 3)


def sketch(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the L2 norm of a 1-D array, followed by its 128 signed sums."""
    sums = np.zeros(SIZE)
    for start in range(0, len(values), SIZE * _BLOCKS_AT_ONCE):
        part = values[start : start + SIZE * _BLOCKS_AT_ONCE]
        blocks = np.pad(part, (0, -len(part) % SIZE)).reshape(-1, SIZE)
        words = _words(start // SIZE, len(blocks))
        negated = np.unpackbits(
            words[:, :2].astype("<u8").view(np.uint8), axis=1, bitorder="little"
        )
        places = (np.arange(SIZE) + (words[:, 2:] % np.uint64(SIZE)).astype(np.int64)) % SIZE
        sums += np.bincount(places.ravel(), np.where(negated, -blocks, blocks).ravel(), SIZE)
    return np.concatenate([[np.linalg.norm(values)], sums])
