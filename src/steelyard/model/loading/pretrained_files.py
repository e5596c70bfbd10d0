"""Reads the files that a model was loaded from, in a folder or in the hub's cache."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor

from steelyard import compat

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_PICKLED_WEIGHTS = "pytorch_model.bin"
_PLAIN_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Whether a tensor's name has these parts depends on the class and on the version of transformers that saved it.
_WRAPPERS = ("model", "transformer", "language_model")
# Only the first expert of a layer is hashed. Names that go on after `.weight.` are the scales of a quantised weight.
_NOT_IN_FINGERPRINT = re.compile(r"experts\.[1-9]|\.weight\.")
_SAMPLED_VALUES = 256


@dataclass(frozen=True)
class PretrainedFiles:
    """A model's folder or hub repository. Its name is empty for a model that was built in memory."""

    name: str
    revision: str | None = None

    @classmethod
    def of(cls, transformer: Any) -> "PretrainedFiles":
        return cls(str(transformer.name_or_path or ""), compat.commit_hash(transformer.config))

    @property
    def is_gone(self) -> bool:
        return Path(self.name).is_absolute() and not Path(self.name).is_dir()

    def file(self, name: str, *, download: bool = False) -> Path | None:
        """Returns the path of one of the model's files, or None if it is not available."""
        if not self.name or self.is_gone:
            return None
        if Path(self.name).is_dir():
            path = Path(self.name, name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision, local_files_only=not download))
        except Exception:  # the file may not exist, and a network error must not keep a model from being saved
            return None

    def config(self) -> dict[str, Any]:
        path = self.file("config.json")
        return read_json(path) if path else {}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the stored tensors. They are memory-mapped, so only the values that are used are read."""
        shards = self._shards(WEIGHTS)
        for path in shards:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, file.get_tensor(name)
        if shards:
            return
        for path in self._shards(_PICKLED_WEIGHTS):
            with suppress(RuntimeError):  # a file from before torch 1.6 cannot be mapped
                yield from torch.load(path, map_location="cpu", mmap=True, weights_only=True).items()

    def plain_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors that are not quantised, by their `short_name`."""
        for name, tensor in self.tensors():
            if tensor.dtype in _PLAIN_DTYPES:
                yield short_name(name), tensor

    def fingerprint(self) -> dict[str, int]:
        """Returns a checksum of the first values of each tensor; empty if the weights cannot be found.

        It is taken from the files, so it does not depend on how the model is loaded. The values are rounded to bf16,
        so a bf16 copy has the same fingerprint. Training moves some of the values by more than that rounding.
        """
        checksums = {}
        for name, tensor in self.plain_tensors():
            if not _NOT_IN_FINGERPRINT.search(name):
                start = tensor.flatten()[:_SAMPLED_VALUES].bfloat16().float()
                checksums[name] = zlib.crc32(start.numpy().astype("<f4").tobytes())
        return dict(sorted(checksums.items()))

    def _shards(self, unsharded_name: str) -> list[Path]:
        """Lists the file of that name, or else the shards that its index names."""
        if path := self.file(unsharded_name):
            return [path]
        index = self.file(f"{unsharded_name}.index.json")
        if index is None:
            return []
        names = sorted(set(read_json(index)["weight_map"].values()))
        paths = [self.file(name) for name in names]
        return [path for path in paths if path]


def short_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
