"""Computes a tensor's sketch exactly as the engine does, with PyTorch alone.

A sketch is 128 sums of the elements with pseudo-random signs. The distance between two sketches
estimates the distance between their tensors, and the sketch of a sum is the sum of the sketches.
"""

import functools

import torch

SIZE = 128
# On a CPU, the doubles of this many blocks stay in the cache.
_BLOCKS_ON_CPU = 1 << 9
_BLOCKS_ELSEWHERE = 1 << 16
_BLOCKS_IN_PAGE = 1 << 16


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number


def _mixed(x: torch.Tensor, shift: int) -> torch.Tensor:
    # PyTorch shifts only signed words, so the copies of the sign bit are masked out.
    return x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))


@functools.lru_cache(maxsize=16)
def _page(index: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the 16 bytes of sign bits and the offset of each block in a page of blocks."""
    first = 3 * index * _BLOCKS_IN_PAGE + 1
    x = torch.arange(first, first + 3 * _BLOCKS_IN_PAGE, device=device)
    x = _mixed(x * _signed(0x9E3779B97F4A7C15), 30)
    x = _mixed(x * _signed(0xBF58476D1CE4E5B9), 27)
    words = _mixed(x * _signed(0x94D049BB133111EB), 31).view(-1, 3)
    return words[:, :2].contiguous().view(torch.uint8), words[:, 2] & (SIZE - 1)


@functools.cache
def _tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the eight signs of each byte, and for each offset the element that each sum gets."""
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device)
    places = torch.arange(SIZE, device=device)
    return (1 - 2 * (bits & 1)).double(), (places - places[:, None]) % SIZE


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's L2 norm, followed by its 128 signed sums, as doubles on the CPU."""
    values, device = tensor.detach().reshape(-1), tensor.device
    signs_of_byte, rotations = _tables(device)
    squares = signs_of_byte.new_zeros(())
    by_offset = signs_of_byte.new_zeros(SIZE, SIZE)
    at_once = _BLOCKS_ON_CPU if device.type == "cpu" else _BLOCKS_ELSEWHERE
    for first in range(0, -(-len(values) // SIZE), at_once):
        part = values[first * SIZE : (first + at_once) * SIZE].double()
        if len(part) % SIZE:
            part = torch.nn.functional.pad(part, (0, -len(part) % SIZE))
        squares += part @ part
        page, start = divmod(first, _BLOCKS_IN_PAGE)
        sign_bytes, offsets = (x[start : start + len(part) // SIZE] for x in _page(page, device))
        signed = signs_of_byte.index_select(0, sign_bytes.view(-1).int()).view(-1).mul_(part)
        by_offset.index_add_(0, offsets, signed.view(-1, SIZE))
    sums = by_offset.gather(1, rotations).sum(0)
    return torch.cat([squares.sqrt()[None], sums]).cpu()
