"""Convolutions, Gated DeltaNet, Mamba2 and attention sinks on the prefix tree, against each example run alone."""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from checkpoints import HYBRIDS, tiny_checkpoint
from tiny import assert_same_gradients, dense_loss, dense_weighted_logprobs, gradients, random_examples

import steelyard as sy
from steelyard.model import patches
from steelyard.model.forward import tree_attention
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.forward.passes import forward_examples
from steelyard.model.forward.tree_recurrence import mixers_of

FAMILIES = [*HYBRIDS, "gpt-oss"]
SCANS = {
    "Qwen3.5": ("torch_chunk_gated_delta_rule", "initial_state"),
    "Nemotron-H": ("mamba2_chunk_scan", "initial_states"),
}


def layout(model):
    return fast_paths_for(model).packing.layout


def modeling_module(model):
    return sys.modules[type(mixers_of(model)[0]).__module__]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.partly_slow(quick=7)
def test_each_takes_the_tree(name, dtype, caplog):
    assert layout(tiny_checkpoint(name, dtype)) == "tree"
    assert not [record for record in caplog.records if record.name == "steelyard"]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.partly_slow(quick=6)
def test_loss_and_gradients(name, checkpointing):
    model = tiny_checkpoint(name).train()
    examples = random_examples(4 if checkpointing else 3, count=12, longest=150)
    expected = dense_loss(model, examples)
    expected_gradients = gradients(model, expected)
    with patches.activation_checkpointing(model, checkpointing):
        actual = sy.loss(model, examples)
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(gradients(model, actual), expected_gradients, 1e-4)  # transformers scans in fp32


@pytest.mark.parametrize("max_tokens", [1, 20, 1000])
@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
@pytest.mark.partly_slow(quick=7)
def test_scores_with_a_prefix_from_the_cache(name, max_tokens):
    model = tiny_checkpoint(name)
    prefix = list(range(10, 80))
    examples = [
        sy.Example(prefix[:length] + ending.tokens, [0] * length + ending.weights)
        for ending, length in zip(random_examples(5, count=9, longest=9), [70, 70, 40] * 3, strict=True)
    ]
    paths = fast_paths_for(model)
    shifted = [paths.packing.shift(example, index) for index, example in enumerate(examples)]
    results = list(forward_examples(model, shifted, paths, max_tokens))
    assert any(batch.tree.num_cached for batch, _ in results) == (max_tokens < 1000)
    for batch, output in results:
        for index, span in batch.targets.by_example():
            actual = torch.nn.functional.logsigmoid(output.log_odds[span]).double()
            torch.testing.assert_close(actual, dense_weighted_logprobs(model, examples[index]), atol=2e-5, rtol=0)


def test_sinks_on_a_long_branch(monkeypatch):
    monkeypatch.setattr(tree_attention, "_LARGEST_DENSE_MASK", 0)
    model = tiny_checkpoint("gpt-oss")
    examples = [sy.Example([5] * 70 + list(range(start, start + 200)), [0] + [1] * 269) for start in (6, 7)]
    expected = gradients(model, dense_loss(model, examples))
    assert_same_gradients(gradients(model, sy.loss(model, examples)), expected, 1e-4)


@pytest.mark.parametrize("name", SCANS)
def test_the_models_scan_gets_each_shared_token_once(name, monkeypatch):
    model = tiny_checkpoint(name)
    function, _ = SCANS[name]
    shapes = []
    original = getattr(modeling_module(model), function)

    def kernel(*args, **kwargs):
        shapes.append(tuple(args[0].shape[:2]))
        return original(*args, **kwargs)

    assert layout(model) == "tree"
    monkeypatch.setattr(modeling_module(model), function, kernel)
    sy.loss(model, [sy.Example([5] * 100 + [token] * 11, [0] * 100 + [1] * 11) for token in (6, 7, 8)])
    assert shapes == [(1, 100), (3, 10)] * len(mixers_of(model))
    assert getattr(modeling_module(model), function) is kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spoil", [lambda state: None, torch.Tensor.detach], ids=["ignored", "no gradient"])
@pytest.mark.parametrize("name", SCANS)
def test_a_scan_that_mistreats_its_initial_state_gets_padded_batches(name, spoil, dtype, monkeypatch):
    model = tiny_checkpoint(name, dtype)
    function, argument = SCANS[name]
    original = getattr(modeling_module(model), function)

    def kernel(*args, **kwargs):
        state = kwargs.get(argument)
        return original(*args, **kwargs | {argument: state if state is None else spoil(state)})

    monkeypatch.setattr(modeling_module(model), function, kernel)
    assert layout(model) == "padded"


def test_a_kernel_for_a_whole_layer_gets_padded_batches(caplog):
    model = tiny_checkpoint("LFM2")
    (mixer,) = mixers_of(model)
    mixer.forward = lambda hidden_states, **_: 1e-9 * mixer.conv(hidden_states.mT)[..., :-2].mT
    assert layout(model) == "padded"
    assert "cannot follow a prefix tree" in caplog.text


def test_mamba2s_fused_training_kernel_is_passed_over(monkeypatch):
    model = tiny_checkpoint("Granite 4").train()
    examples = random_examples(0)
    expected = dense_loss(model, examples).item()
    monkeypatch.setattr(modeling_module(model), "mamba2_split_conv1d_scan_combined", lambda *_, **__: 1 / 0)
    assert sy.loss(model, examples).item() == pytest.approx(expected, rel=1e-5)


def test_another_thread_runs_its_model_plainly_meanwhile():
    model = tiny_checkpoint("LFM2")
    other = tiny_checkpoint("LFM2")
    tokens = torch.tensor([[5, 6, 7]])
    seen = []
    assert layout(model) == "tree"
    with ThreadPoolExecutor(1) as pool:
        model.model.embed_tokens.register_forward_hook(lambda *_: seen.append(pool.submit(other, tokens).result()))
        sy.loss(model, random_examples(0))
    assert torch.equal(seen[0].logits, other(tokens).logits)


def taking_packed_stretches(scan, calls, *, heeds_borders=True):
    """Makes transformers' scan take `cu_seqlens` as FLA's kernel does."""

    def kernel(query, key, value, g, beta, initial_state=None, cu_seqlens=None, cu_seqlens_cpu=None, **options):
        calls.append(tuple(query.shape[:2]))
        if cu_seqlens is None or not heeds_borders:
            state = initial_state if initial_state is None or cu_seqlens is None else initial_state[:1]
            return scan(query, key, value, g=g, beta=beta, initial_state=state, **options)
        assert len(query) == 1
        results = []
        for index, (start, stop) in enumerate(pairwise(cu_seqlens_cpu.tolist())):
            q, k, v, decay, rate = (part[:, start:stop] for part in (query, key, value, g, beta))
            state = None if initial_state is None else initial_state[index, None]
            results.append(scan(q, k, v, g=decay, beta=rate, initial_state=state, **options))
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), None if states[0] is None else torch.cat(states)

    return kernel


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_kernel_that_takes_packed_stretches_is_called_once_for_each_level(checkpointing, monkeypatch):
    model = tiny_checkpoint("Qwen3.5").train()
    calls = []
    function = SCANS["Qwen3.5"][0]
    ends = [[token] * length for token, length in ((6, 3), (7, 40), (8, 90))]
    sequences = [*([5] * 30 + end for end in ends), [9] * 4, [10] * 120]
    examples = [sy.Example(tokens, [0] + [1] * (len(tokens) - 1)) for tokens in sequences]
    expected = gradients(model, dense_loss(model, examples))
    monkeypatch.setattr(
        modeling_module(model), function, taking_packed_stretches(getattr(modeling_module(model), function), calls)
    )
    assert fast_paths_for(model).packed_scans
    calls.clear()
    with patches.activation_checkpointing(model, checkpointing):
        assert_same_gradients(gradients(model, sy.loss(model, examples)), expected, 1e-4)
    # An example's last token is not an input. A checkpointed layer runs twice.
    passes = 2 if checkpointing else 1
    assert calls == [(1, 30 + 3 + 119), (1, 2 + 39 + 89)] * len(mixers_of(model)) * passes


@pytest.mark.parametrize("ignores_borders", [False, True], ids=["refuses them", "ignores them"])
def test_any_other_kernel_keeps_the_tree_with_padded_stretches(ignores_borders, monkeypatch, warned):
    model = tiny_checkpoint("Qwen3.5")
    function = SCANS["Qwen3.5"][0]
    if ignores_borders:
        kernel = taking_packed_stretches(getattr(modeling_module(model), function), [], heeds_borders=False)
        monkeypatch.setattr(modeling_module(model), function, kernel)
    assert (layout(model), fast_paths_for(model).packed_scans, warned) == ("tree", False, [])
