"""Writes and reads a checkpoint's tensors through `torch.distributed.checkpoint`, as safetensors and with no pickle.

Each rank writes its shards, or under DDP its part of the tensors, and reads the slices that it needs, whatever the
number of ranks that wrote them. The files of format 1 hold whole tensors, and read the same way.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from steelyard.distributed import fsdp
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.fileio import checksum

_MAX_CLONED_ELEMENTS = 4096
# The size of the whole tensors in one file. While it writes, a rank holds two copies of its part on the host.
_FILE_BYTES = 2**30
_FILE_BYTES_ON_CPU = 2**26  # smaller, since on a CPU those copies would raise the run's peak memory


def write_tensors(tensors: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> dict[str, int]:
    """Writes the tensors, and returns each file's checksum. Every rank must call it."""
    is_shared = not ranks.any(not folder.is_dir())  # if some rank does not see the folder, rank 0 writes everything
    groups = list(_keys_by_file(tensors))
    file_numbers: dict[str, int] = {}
    for number, group in enumerate(groups, start=1):
        file_numbers |= dict.fromkeys(group, number)
    for group in groups:
        part = {key: tensors[key].detach() for key in group}
        if not is_shared:
            part = {key: fsdp.full_tensor(tensor) for key, tensor in part.items()}
        # safetensors refuses tensors that share memory, as the 8-bit optimizer's small tables do.
        part |= {key: tensor.clone() for key, tensor in part.items() if tensor.numel() <= _MAX_CLONED_ELEMENTS}
        if is_shared or ranks.is_main:
            with _plain_errors():
                writer = _Writer(str(folder), file_numbers, save_distributed=True)
                writer.ranks = ranks if is_shared else ALONE
                save(part, storage_writer=writer, no_dist=not is_shared or ranks.size == 1)
        ranks.meet()  # rank 0 may have written alone
    own_checksums = {path.name: checksum(path) for path in folder.glob(f"shard-{ranks.rank + 1:05d}-*")}
    checksums: dict[str, int] = {}
    for rank_checksums in ranks.all_gather(own_checksums):
        checksums |= rank_checksums
    return dict(sorted(checksums.items()))


class _Writer(HuggingFaceStorageWriter):
    """Waits for a rank with a slow disk. Otherwise torch's next collective would give up after `rank_timeout`."""

    ranks = ALONE

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        finally:
            self.ranks.meet()


class TensorReader:
    """Reads only the given files, and ignores any others in their folder.

    Attributes:
        stored: For each key, its `size` and its `properties.dtype`.
    """

    def __init__(self, files: list[Path]) -> None:
        self._reader = HuggingFaceStorageReader(str(files[0].parent))
        vars(self._reader.fs)["ls"] = lambda _: list(map(str, files))
        self.stored: dict[str, Any] = self._reader.read_metadata().state_dict_metadata

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        with _plain_errors():
            load(tensors, storage_reader=self._reader, no_dist=True)


def _keys_by_file(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    limit = _FILE_BYTES_ON_CPU if all(tensor.is_cpu for tensor in tensors.values()) else _FILE_BYTES
    for key, tensor in tensors.items():
        tensor_bytes = tensor.numel() * tensor.itemsize
        if group and size + tensor_bytes > limit:
            yield group
            group = []
            size = 0
        group.append(key)
        size += tensor_bytes
    yield group


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises the first failed rank's own error, such as a full disk, instead of torch's wrapper around all errors."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from None
