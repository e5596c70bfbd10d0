"""The simulated device notices what it is there to notice."""

import pytest
import torch
from simulated_device import NAME, measured
from tiny import random_examples

import steelyard as sy

WAITS = {
    "item": lambda x: x.sum().item(),
    "a condition": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "a download": lambda x: x.cpu(),
    "a blocking upload": lambda x: torch.ones(3).to(x.device),
    "a tensor from a list": lambda x: torch.tensor([1, 2], device=x.device),
    "a boolean index": lambda x: x[x > 0],
    "an index on the host": lambda x: x[[0, 2]],
    "nonzero": lambda x: x.nonzero(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WAITS)
def test_it_counts_a_wait(name, mode):
    x = torch.ones(3, device=NAME)
    with mode(), measured() as counts:
        WAITS[name](x)
    assert counts.waits.total() == 1


def test_it_counts_operations_but_not_views():
    x = torch.ones(3, device=NAME)
    with measured() as counts:
        (x[None].T * 2 + torch.ones(3).pin_memory().to(NAME, non_blocking=True)).exp()
    assert (counts.operations.total(), counts.waits.total()) == (4, 0)


def test_it_counts_the_modules_of_a_walk(model):
    with measured() as counts:
        modules = list(model.modules())
    assert counts.modules == len(modules)


def test_a_tensor_that_is_left_on_the_host_is_refused(model):
    model.to(NAME).model.norm.register_forward_hook(lambda _, __, output: output + torch.zeros(32))
    with pytest.raises(RuntimeError, match="same device"):
        sy.loss(model, random_examples(0))


def test_it_has_an_autocast():
    x = torch.ones(3, 3, device=NAME)
    with torch.autocast(NAME, torch.float16):
        assert [(x @ x).dtype, (x @ x).softmax(0).dtype] == [torch.float16, torch.float32]
