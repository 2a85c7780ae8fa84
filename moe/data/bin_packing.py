"""Packs items into bins of equal capacity by best-fit decreasing.

It works on the histogram of the item sizes, so its time does not grow with the number of items.
"""

import bisect
from typing import NamedTuple

import numpy as np


class BinGroup(NamedTuple):
    """Bins whose items have the same sizes."""

    item_sizes: tuple[int, ...]
    bin_count: int


def pack_bins(size_counts: np.ndarray, capacity: int) -> list[BinGroup]:
    """Returns bins that together hold `size_counts[size]` items of each size from 1 to `capacity`."""
    # Sorted by free space. The last group is a sufficient supply of empty bins.
    groups = [BinGroup((), int(size_counts.sum()) + 1)]
    free_spaces = [capacity]

    def insert_group(item_sizes: tuple[int, ...], bin_count: int) -> None:
        if bin_count:
            free_space = capacity - sum(item_sizes)
            index = bisect.bisect(free_spaces, free_space)
            free_spaces.insert(index, free_space)
            groups.insert(index, BinGroup(item_sizes, bin_count))

    for size in range(len(size_counts) - 1, 0, -1):
        item_count = int(size_counts[size])
        while item_count:
            index = bisect.bisect_left(free_spaces, size)
            group = groups.pop(index)
            items_per_bin = min(item_count, free_spaces.pop(index) // size)
            bin_count = min(group.bin_count, item_count // items_per_bin)
            insert_group(group.item_sizes, group.bin_count - bin_count)
            insert_group(group.item_sizes + (size,) * items_per_bin, bin_count)
            item_count -= bin_count * items_per_bin
    return groups[:-1]
