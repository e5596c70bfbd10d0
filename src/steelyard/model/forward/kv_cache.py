"""The KV cache that keeps a shared prefix from one micro-batch to the next, when scoring."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from steelyard.batching.layouts import PrefixTree
from steelyard.devices import to_device


class KVCache:
    """Holds the keys and values of each attention layer, and the inputs of each convolution and recurrent layer.

    The layers run in the same order in each batch, so the entries form a queue.
    """

    def __init__(self) -> None:
        self._entries: deque[list[Tensor]] = deque()

    def extend(self, tree: PrefixTree, tensors: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
        """Prepends the cached nodes to each tensor along `dim`, and caches those that the next batch needs."""
        if tree.num_cached:
            tensors = [torch.cat(pair, dim) for pair in zip(self._entries.popleft(), tensors, strict=True)]
        if len(tree.to_cache):
            nodes = to_device(tree.to_cache, tensors[0].device)
            self._entries.append([tensor.index_select(dim, nodes) for tensor in tensors])
        return tensors
