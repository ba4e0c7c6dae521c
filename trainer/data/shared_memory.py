"""How a loader's worker hands a batch over. PyTorch uses /dev/shm, of which a container gets 64 MB by default."""

import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils import worker

_MOUNT = Path("/dev/shm")
# Other workers, of this process and of its peers, fill the mount at the same time.
_SPARE_BYTES, _SPARE_BATCHES = 256 << 20, 32


@dataclass(frozen=True)
class _ByPipe:
    pickled: bytes


def packed(batch: Any) -> Any:
    """Where the mount is short of room, the batch goes through the worker's pipe, at the cost of two copies."""
    size = sum(leaf.nbytes for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and not leaf.is_sparse)
    return batch if _free_bytes() >= _SPARE_BYTES + _SPARE_BATCHES * size else _ByPipe(pickle.dumps(batch))


def unpacked(item: Any) -> Any:
    return pickle.loads(item.pickled) if isinstance(item, _ByPipe) else item


@contextmanager
def in_private_memory() -> Iterator[None]:
    """In a worker, PyTorch's own collation would stack straight into the mount, whether it has room or not."""
    if (info := worker._worker_info) and _free_bytes() < _SPARE_BATCHES * _SPARE_BYTES:
        worker._worker_info = None
    try:
        yield
    finally:
        worker._worker_info = info


def _free_bytes() -> float:
    return shutil.disk_usage(_MOUNT).free if _MOUNT.is_dir() else float("inf")
