"""Chooses a model's shortcuts by holding each against the model's own forward pass."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from steelyard.batching.micro_batches import Layout, Packing, micro_batches
from steelyard.batching.targets import ShiftedExample
from steelyard.devices import input_device, without_cudnn_attention
from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.logging import warn_once
from steelyard.model import introspect, led, patches
from steelyard.model.encoder import start_token
from steelyard.model.forward import FastPaths, forward_batch, forward_examples
from steelyard.model.kernels import cpu_lora, cpu_norms
from steelyard.model.kernels.cpu_last_layer import last_mlp
from steelyard.model.kernels.cpu_matmuls import fastest_products
from steelyard.model.lm_head import LogitTransform
from steelyard.model.verify import checked_once, fault_of, rounding_tolerance

# One object for all layers and passes, since a compiled layer is compiled again for each new one.
_fused_gelu = partial(F.gelu, approximate="tanh")


@checked_once
def fast_paths_for(model: nn.Module) -> FastPaths:
    """The fastest route that gives the model's own results."""
    return _Probe(model).best_route()


class _Probe:
    """A few short rows, some with a shared prefix, and what the model makes of each alone."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.transformer = model, introspect.transformer_of(model)
        self.name = type(self.transformer).__name__
        self.device, self.tolerance = input_device(model), rounding_tolerance(model)
        self.seq2seq = introspect.has_encoder(model)
        self.safest = Packing("single", keep_tail=True, start_token=start_token(model) if self.seq2seq else 0)

        vocabulary = min(introspect.text_config(model).vocab_size, 1000)
        a, b, c, d = np.random.RandomState(0).randint(vocabulary // 4, vocabulary, size=(4, 4)).tolist()
        self.tokens = [a + b, a + c[:3], [vocabulary - 1, *d, *a[:2]]]
        # Long enough for LongT5's blocks of global tokens.
        self.sources: list[Any] = [(b + c) * 3, (b + c) * 3, (d + a) * 5] if self.seq2seq else [None] * 3
        own = self._own_logits(self.tokens[0])
        if own is None:
            raise SteelyardError(f"{self.name} gives no logits. Load the model with sy.load or AutoModelForCausalLM.")
        self.logits = own
        self.expected = self._log_odds(FastPaths(self.safest))

    def best_route(self) -> FastPaths:
        paths = FastPaths(self.safest)
        if not self.expected.isfinite().all():
            raise SteelyardError(
                f"{self.name} gives non-finite logits on a few ordinary tokens. "
                "Check its weights, or load it in bf16 or fp32."
            )
        with_head: list[FastPaths] = []
        if fault := fault_of(lambda: with_head.append(self._with_head(paths))):
            warn_once(f"{self.name}: {fault}, so it makes all its logits at once, which takes more memory.")
        else:
            (paths,) = with_head

        keep_tail = bool(introspect.auxiliary_coefficient(self.model))
        stable_length = introspect.stable_length(self.model)
        keep_tail |= math.isfinite(stable_length)

        def laid(layout: Layout) -> FastPaths:
            return replace(paths, packing=Packing(layout, stable_length, keep_tail, self.safest.start_token))

        if not self.seq2seq:
            fault = introspect.obstacle_to_tree(self.model) or fault_of(lambda: self._check_tree(laid("tree")))
            if not fault:
                return self._trimmed(laid("tree"))
        if padding_fault := fault_of(lambda: self._compare(laid("padded"), "padding changes its results")):
            warn_once(f"{self.name}: {padding_fault}, so rows run one at a time, which is slower.")
            return paths
        if not self.seq2seq:
            warn_once(f"{self.name}: {fault}, so rows are padded instead of packed, which is slower.")
        return laid("padded")

    def _with_head(self, paths: FastPaths) -> FastPaths:
        if (head := introspect.lm_head_of(self.model)) is None:
            raise NotImplementedError("it names no head")
        transform = self._fit_transform(head)
        paths = replace(paths, head="fused" if introspect.is_plain_linear(head) else "module", transform=transform)
        self._compare(paths, "its logits do not follow from its head")
        return paths

    def _fit_transform(self, head: nn.Module) -> LogitTransform:
        """Feeds made-up logits through whatever follows the head. Real ones may be too small to show a cap."""
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        levels = torch.tensor([0, 2**-20, 2**40, -300, -20, 1, 7, 60], dtype=dtype, device=self.device)

        def inject(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            made_up = logits.new_zeros(logits.shape, dtype=dtype)
            made_up[0, -len(levels) :] = levels[:, None]
            return made_up

        with head.register_forward_hook(inject):
            seen = self._own_logits(self.tokens[0])
        assert seen is not None
        seen = seen[-len(levels) :].to(dtype) - getattr(self.transformer, "final_logits_bias", 0)
        scale, top = (seen[1, 0] / levels[1]).item(), seen[2, 0].item()
        transform = LogitTransform(seen.shape[1], scale, top if top < scale * levels[2] / 2 else None)
        if not torch.allclose(seen, transform(levels[:, None]).to(seen.device), rtol=1e-5, atol=1e-7):
            raise NotImplementedError("it changes its logits in an unknown way")
        return transform

    def _check_tree(self, paths: FastPaths) -> None:
        self._compare(paths, "packing changes its results")
        self._compare(paths, "a prefix cannot be carried between its batches", max_tokens=1)
        # Rounding in half precision can hide a leak or a wrong position, so look for each by itself.
        (batch,) = micro_batches(self._rows(paths), paths.packing)
        assert batch.tree is not None
        before = forward_batch(self.model, batch, paths).log_odds
        stretched = replace(batch, tree=replace(batch.tree, depth=batch.tree.depth * 2))
        if torch.equal(before, forward_batch(self.model, stretched, paths).log_odds):
            raise NotImplementedError("it ignores position ids")
        first_tree = batch.tree.reach[0]
        tokens = np.where(np.arange(batch.tokens.shape[1]) < first_tree, batch.tokens // 2, batch.tokens)
        moved = forward_batch(self.model, replace(batch, tokens=tokens), paths).log_odds - before
        elsewhere = torch.as_tensor(batch.targets.position >= first_tree, device=moved.device)
        if moved[elsewhere].abs().mean() > 0.05 * moved[~elsewhere].abs().mean():
            raise NotImplementedError("packed rows affect each other")

    def _trimmed(self, paths: FastPaths) -> FastPaths:
        """On a GPU the last layer stays as the others, with which it shares a compiled graph."""
        if self.device.type != "cpu" or (mlp := last_mlp(self.model)) is None:
            return paths
        trimmed, (batch,) = replace(paths, trims=True), micro_batches(self._rows(paths), paths.packing)
        unread = torch.as_tensor(np.setdiff1d(np.arange(batch.tokens.shape[1]), batch.targets.position))

        def check() -> None:
            # A faint effect of the other positions would pass for rounding. A NaN does not.
            with mlp.register_forward_hook(lambda _, __, output: output.index_fill(-2, unread, torch.nan)):
                if forward_batch(self.model, batch, paths).log_odds.isnan().any():
                    raise NotImplementedError("its last layer's work affects other positions")
            self._compare(trimmed, "its last layer mixes positions")

        if fault := fault_of(check):
            warn_once(f"{self.name}: {fault}, so that layer runs at every position, which is a little slower.")
        return paths if fault else trimmed

    def _compare(self, paths: FastPaths, complaint: str, max_tokens: float = math.inf) -> None:
        error = (self._log_odds(paths, max_tokens) - self.expected).abs().mean()
        if not error <= self.tolerance * (self.expected.abs().mean() + self.logits.abs().amax()):
            raise NotImplementedError(complaint)

    def _rows(self, paths: FastPaths) -> list[ShiftedExample]:
        # The first two rows read nothing in the start that they share, so that it can be carried.
        pairs = zip(self.tokens, self.sources, strict=True)
        examples = (Example(tokens, [0.0] * 3 + [1.0] * (len(tokens) - 3), source) for tokens, source in pairs)
        return [paths.packing.shift(example, i) for i, example in enumerate(examples)]

    def _log_odds(self, paths: FastPaths, max_tokens: float = math.inf) -> Tensor:
        results = list(forward_examples(self.model, self._rows(paths), paths, max_tokens))
        values = torch.cat([output.log_odds for _, output in results])
        order = np.concatenate([batch.targets.example_index for batch, _ in results]).argsort(kind="stable")
        return values[torch.as_tensor(order, device=values.device)]

    def _own_logits(self, tokens: list[int]) -> Tensor | None:
        ids = torch.tensor([tokens], device=self.device)
        decoder = {"decoder_input_ids": ids} if self.seq2seq else {}
        output = self.model(
            input_ids=ids, attention_mask=torch.ones_like(ids), **decoder, use_cache=False, return_dict=True
        )
        logits = getattr(output, "logits", None)
        return logits[0] if isinstance(logits, Tensor) and logits.ndim == 3 else None


@contextmanager
def fast_forwards(model: nn.Module, precision: str, *, decoding: bool = False) -> Iterator[None]:
    """It must span a forward pass and its backward pass, in which checkpointed layers run again.

    `decoding` says that the passes have one token for each row.
    """
    device = input_device(model)
    with ExitStack() as stack:
        stack.enter_context(without_cudnn_attention(device))
        stack.enter_context(patches.replaced_forwards(_faster_forwards(model)))
        if device.type == "cpu":
            width = 0 if decoding else getattr(introspect.text_config(model), "hidden_size", 0)
            stack.enter_context(fastest_products(precision, width))
        yield


def _faster_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    modules = [module for module in model.modules() if "forward" not in vars(module)]
    forwards: dict[nn.Module, Callable[..., Any]] = {
        m: partial(led.attend, m) for m in led.replaceable_attentions(model)
    }
    # GPT-2 and FLAN-T5 spell this formula out in eight passes over their widest tensor.
    forwards |= {module: _fused_gelu for module in modules if type(module) is NewGELUActivation}
    if input_device(model).type == "cpu" and not fsdp.is_sharded(model):
        forwards |= {m: own for m in modules if (own := cpu_norms.faster_forward(m) or cpu_lora.faster_forward(m))}
    return forwards
