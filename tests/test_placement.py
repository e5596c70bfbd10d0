"""What the simulated device cannot show: a model on two devices, and the random state of MPS."""

from functools import partial

import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from tiny import assert_matches_dense, random_examples, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from steelyard.devices import replaying_mps_rng
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.head.lm_head import checkpointed_head


class OneDevice(TorchDispatchMode):
    """Refuses operands on two devices, as a GPU does. The meta device alone does not always refuse them."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim}
        assert len(devices) <= 1, operator
        return operator(*args, **kwargs or {})


def test_a_head_that_a_device_map_has_moved_is_still_chunked():
    model = tiny_model(tie_word_embeddings=True)
    add_hook_to_module(model.lm_head, AlignDevicesHook(execution_device="cpu"))
    assert fast_paths_for(model).head == "module"
    assert_matches_dense(model, random_examples(0))

    weight = torch.empty(10, 4, device="meta")
    targets = torch.zeros(3, dtype=torch.long)
    with OneDevice(), torch.no_grad():
        output = checkpointed_head(lambda hidden: hidden.to("meta") @ weight.T, torch.ones(3, 4), targets, 10, None)
    assert output.log_odds.is_meta


def test_checkpointing_replays_the_dropout_of_mps(monkeypatch):
    monkeypatch.setattr(torch.mps, "get_rng_state", torch.get_rng_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", torch.set_rng_state)
    ones = torch.ones(100, requires_grad=True)
    options = {"use_reentrant": False, "preserve_rng_state": False, "context_fn": replaying_mps_rng}
    dropped = checkpoint(partial(F.dropout, p=0.5), ones, **options)
    torch.rand(1)
    state = torch.get_rng_state()
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)
    assert torch.equal(torch.get_rng_state(), state)
