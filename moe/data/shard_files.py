"""Memory-maps the shards that `ShardWriter` wrote."""

import mmap
from pathlib import Path

import numpy as np

from moe.data.shard import Shard
from moe.data.shard_writer import StoredShard, get_array_path


class ShardFiles:
    """The shard files in `directory`. Each is mapped once, for all its shards, because a mapping holds a descriptor."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._memory_maps: dict[Path, mmap.mmap] = {}

    def _map_file(self, shard: StoredShard, array_name: str) -> mmap.mmap:
        path = get_array_path(self._directory, shard.split, array_name)
        if path not in self._memory_maps:
            with path.open("rb") as file:
                self._memory_maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._memory_maps[path]

    def _map_array(self, shard: StoredShard, array_name: str, dtype: str) -> np.ndarray:
        start, end = shard.byte_ranges[array_name]
        return np.frombuffer(self._map_file(shard, array_name), dtype, (end - start) // np.dtype(dtype).itemsize, start)

    def open_shard(self, shard: StoredShard, name: str) -> Shard:
        """Opens `shard` as the domain `name`."""
        mask_start, mask_end = shard.byte_ranges["mask"]
        return Shard(
            name=name,
            metadata=shard.metadata,
            tokens=self._map_array(shard, "tokens", shard.metadata.dtype),
            spans=self._map_array(shard, "spans", "int64").reshape(-1, 3),
            loss_mask=self._map_array(shard, "mask", "bool") if mask_end > mask_start else None,
            target_counts=self._map_array(shard, "counts", "int64"),
            memory_map=self._map_file(shard, "tokens"),
        )
