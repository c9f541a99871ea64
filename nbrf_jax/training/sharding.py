"""Data parallelism: the weights and data are replicated, and each batch is sharded.

The step is written for one device and partitioned by XLA, so batch statistics and noise cover the
whole batch for any number of devices or hosts.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nbrf_jax.errors import InputError


@dataclass(frozen=True)
class Placement:
    """The devices of a run. If there are none, arrays stay on JAX's default device."""

    devices: tuple[Any, ...] = ()

    @property
    def is_multi_host(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def is_primary_host(self) -> bool:
        return not self.is_multi_host or jax.process_index() == 0

    def replicate(self, tree: Any) -> Any:
        """Copy this host's arrays in `tree` to every device."""
        if not self.devices:
            return jax.device_put(tree)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self._create_sharding(), x.__getitem__),
            jax.tree.map(np.asarray, tree),
        )

    def unreplicate(self, tree: Any) -> Any:
        """Move the replicated arrays in `tree` to the default device."""
        return jax.device_put(jax.device_get(tree)) if self.devices else tree

    def copy(self, tree: Any) -> Any:
        """Copy `tree` to new buffers on the same devices, which survive the originals' donation."""
        sharding = self._create_sharding() if self.devices else None
        return jax.device_put(tree, sharding, may_alias=False)

    def shard_rows(self, rows: Array) -> Array:
        """Under jit, shard the leading axis of `rows` across the devices."""
        return self._constrain_sharding(rows, "rows")

    def constrain_replicated(self, tree: Any) -> Any:
        """Under jit, replicate each array in `tree` on every device."""
        return self._constrain_sharding(tree)

    def reduce_any_across_hosts(self, flag: bool) -> bool:
        """Return whether `flag` is true on any host. Every host must call this."""
        return bool(process_allgather(np.bool_(flag)).any()) if self.is_multi_host else flag

    def check_equal_across_hosts(self, value: object) -> None:
        """Raise `InputError` unless `repr(value)` is the same on every host."""
        digest = np.frombuffer(hashlib.sha256(repr(value).encode()).digest(), np.uint8)
        if self.is_multi_host and (process_allgather(digest) != digest).any():
            raise InputError(
                "the hosts differ in settings, data or checkpoint; run the same command on each, "
                "with a shared output directory"
            )

    def _create_sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), ("rows",)), PartitionSpec(*axes))

    def _constrain_sharding(self, tree: Any, *axes: str) -> Any:
        if not self.devices:
            return tree
        return jax.lax.with_sharding_constraint(tree, self._create_sharding(*axes))
