"""Runs a few short examples through each of a model's fast paths, and compares them with its plain forward pass."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.batching.layouts import Batch, collate_padded
from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.targets import ShiftedExample
from steelyard.devices import (
    HALF_DTYPES,
    has_cpu_kernels,
    input_device,
    to_device,
    wider_than_fp16,
)
from steelyard.errors import SteelyardError
from steelyard.example import Example, Ints
from steelyard.logging import warn_once
from steelyard.model import introspect, patches
from steelyard.model.forward.encoder import start_token
from steelyard.model.forward.outputs import logits_of
from steelyard.model.forward.passes import FastPaths, forward_batch, forward_examples
from steelyard.model.forward.tree_attention import obstacle_to_tree
from steelyard.model.forward.tree_recurrence import checking_scans, mixers_of
from steelyard.model.forward.verify import (
    Mismatch,
    assert_same_logprobs,
    assert_unaffected,
    find_model_mismatch,
    verify_model_path,
)
from steelyard.model.head.lm_head import LogitTransform
from steelyard.model.kernels import cpu_packed_t5
from steelyard.model.kernels.cpu_last_layer import last_mlp
from steelyard.settings.fast_paths import is_on


def with_limits(packing: Packing, model: nn.Module) -> Packing:
    """Adds the model's limits on batching to `packing`."""
    stable_length = introspect.stable_length(model)
    keep_tail = bool(introspect.auxiliary_coefficient(model)) or math.isfinite(stable_length)
    return replace(packing, max_batched_length=stable_length, keep_tail=keep_tail)


class _Unrounded(Tensor):
    """Made-up logits that ignore a model's casts to half precision, which would overflow them or blur the fit."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        is_cast = func in (Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16)
        if is_cast and isinstance(args[0], cls) and getattr(result, "dtype", None) in HALF_DTYPES.values():
            return args[0].to(result.device)
        return result


class Probe:
    """Runs three short examples, two of which share a prefix, through each fast path and through the plain path."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.transformer = introspect.transformer_of(model)
        self.name = type(self.transformer).__name__
        self.device = input_device(model)
        self.seq2seq = introspect.has_encoder(model)
        first_token = start_token(model) if self.seq2seq else 0
        self.plain_paths = FastPaths(Packing("single", keep_tail=True, start_token=first_token))

        vocabulary = min(introspect.text_config(model).vocab_size, 1000)
        a, b, c, d = np.random.RandomState(0).randint(vocabulary // 4, vocabulary, size=(4, 4)).tolist()
        self.tokens = [a + b, a + c[:3], [vocabulary - 1, *d, *a[:2]]]
        self.sources: list[Any] = [None] * 3
        if self.seq2seq:  # the sources must be long enough for LongT5's blocks of global tokens
            self.sources = [(b + c) * 3, (b + c) * 3, (d + a) * 5]
        self._packed_scans: list[bool] = []  # for each precision, whether the scan was right on packed stretches
        self._plain_results: dict[bool, tuple[Tensor, Tensor]] = {}  # with and without autocast
        expected, _ = self._expected()
        if not expected.isfinite().all():
            raise SteelyardError(
                f"{self.name} gives non-finite logits on a few ordinary tokens. "
                f"Check its weights, or use {wider_than_fp16(self.device)}."
            )

    def choose_head(self, paths: FastPaths) -> FastPaths:
        chunked = paths

        def check() -> None:
            nonlocal chunked
            head = introspect.lm_head_of(self.model)
            if head is None:
                raise Mismatch("it names no LM head")
            transform = self._fit_transform(head)
            is_linear = introspect.is_plain_linear(head)
            chunked = replace(paths, head="linear" if is_linear else "module", transform=transform)
            self._compare(chunked, "its logits do not follow from its LM head")

        if verify_model_path(self.model, check, otherwise="it makes all its logits at once, which takes more memory"):
            return chunked
        return paths

    def choose_layout(self, paths: FastPaths) -> FastPaths:
        packing = with_limits(paths.packing, self.model)
        tree = replace(paths, packing=replace(packing, layout="tree"))
        padded = replace(paths, packing=replace(packing, layout="seq2seq" if self.seq2seq else "padded"))

        packing_mismatch = None
        if not self.seq2seq and is_on("prefix_tree"):
            check = partial(self._check_tree, tree)
            packing_mismatch = obstacle_to_tree(self.model) or find_model_mismatch(self.model, check)
            if not packing_mismatch:
                return replace(tree, packed_scans=bool(self._packed_scans) and all(self._packed_scans))
        elif self.seq2seq and cpu_packed_t5.can_pack(self.model):
            packed = replace(paths, packing=replace(packing, layout="packed_seq2seq"))
            packing_mismatch = find_model_mismatch(self.model, lambda: self._check_padded(packed, "packing"))
            if not packing_mismatch:
                return packed
        if not is_on("padded_batches"):
            return paths
        check_padding = partial(self._check_padded, padded, "padding")
        if not verify_model_path(self.model, check_padding, otherwise="examples run one at a time, which is slower"):
            return paths
        if packing_mismatch:
            warn_once(f"{self.name}: {packing_mismatch}, so examples are padded instead of packed, which is slower.")
        return padded

    def choose_last_mlp(self, paths: FastPaths) -> FastPaths:
        # On a GPU the last layer stays like the others, with which it shares a compiled graph.
        if paths.packing.layout != "tree" or not has_cpu_kernels(self.device):
            return paths
        mlp = last_mlp(self.model)
        if mlp is None:
            return paths
        trimmed = replace(paths, trim_last_mlp=True)
        (batch,) = micro_batches(self._examples(paths), paths.packing)
        no_target = to_device(np.setdiff1d(np.arange(batch.tokens.shape[1]), batch.targets.position), self.device)

        def check() -> None:
            # A faint effect on other positions would look like rounding, but a NaN cannot be missed.
            with mlp.register_forward_hook(lambda _, __, output: output.index_fill(-2, no_target, torch.nan)):
                if forward_batch(self.model, batch, paths).log_odds.isnan().any():
                    raise Mismatch("its last layer's output affects other positions")
            self._compare(trimmed, "its last layer mixes positions")

        otherwise = "that layer runs at every position, which is a little slower"
        if verify_model_path(self.model, check, otherwise=otherwise):
            return trimmed
        return paths

    def _fit_transform(self, head: nn.Module) -> LogitTransform:
        """Finds the scale and soft cap after the LM head from made-up logits. Real ones may be too small to show it."""
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        # The second level is so small that it shows the scale, and the third so large that it shows the cap.
        levels = torch.tensor([0, 2**-20, 2**40, -300, -20, 1, 7, 60], dtype=dtype, device=self.device)

        def inject(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            made_up = logits.new_zeros(logits.shape, dtype=dtype)
            made_up[0, -len(levels) :] = levels[:, None]
            return made_up.as_subclass(_Unrounded)

        with head.register_forward_hook(inject):
            logits = self._plain_logits().as_subclass(Tensor)
        logits = logits[-len(levels) :].to(dtype) - getattr(self.transformer, "final_logits_bias", 0)
        scale = (logits[1, 0] / levels[1]).item()
        largest = logits[2, 0].item()
        is_capped = largest < scale * levels[2] / 2
        transform = LogitTransform(logits.shape[1], scale, largest if is_capped else None)
        if not torch.allclose(logits, transform(levels[:, None]).to(logits.device), rtol=1e-5, atol=1e-7):
            raise Mismatch("it changes its logits in an unknown way")
        return transform

    def _check_tree(self, paths: FastPaths) -> None:
        with checking_scans(self._packed_scans):
            self._compare(paths, "packing changes its results")
        self._compare(paths, "a prefix from the KV cache changes its results", max_tokens=1)

        # Rounding in half precision can hide a wrong position or a leak, so each has a check of its own.
        (batch,) = micro_batches(self._examples(paths), paths.packing)
        assert batch.tree is not None
        before = forward_batch(self.model, batch, paths).log_odds
        stretched = replace(batch, tree=replace(batch.tree, depth=batch.tree.depth * 2))
        needs_positions = introspect.has_position_embeddings(self.model) or not mixers_of(self.model)
        if needs_positions and torch.equal(before, forward_batch(self.model, stretched, paths).log_odds):
            raise Mismatch("it ignores position ids")

        # Changing the tokens of the first tree must not change the results of any other tree.
        first_tree_end = batch.tree.subtree_end[0]
        tokens = np.where(np.arange(batch.tokens.shape[1]) < first_tree_end, batch.tokens // 2, batch.tokens)
        edited = replace(batch, tokens=tokens)
        elsewhere = torch.as_tensor(batch.targets.position >= first_tree_end, device=before.device)
        change = forward_batch(self.model, edited, paths).log_odds - before
        assert_unaffected(self.model, change[elsewhere], change[~elsewhere], "packed examples affect each other")
        change = self._as_in_training(edited, paths) - self._as_in_training(batch, paths)
        assert_unaffected(self.model, change[elsewhere], change[~elsewhere], "its attention in training mixes examples")

    def _as_in_training(self, batch: Batch, paths: FastPaths) -> Tensor:
        """Returns the log-odds with attention in train mode, where it may take a kernel that ignores the mask."""
        with ExitStack() as stack:
            # Without gradients MPS takes its kernel for inference, which refuses dropout.
            stack.enter_context(patches.without_dropout(self.model, True))
            for module in introspect.attention_modules(self.model):
                stack.enter_context(patches.replaced_attribute(module, "training", True))
            return forward_batch(self.model, batch, paths).log_odds

    def _check_padded(self, paths: FastPaths, name: str) -> None:
        self._compare(paths, f"{name} changes its results")
        batch = collate_padded(self._examples(paths))
        if paths.packing.layout == "packed_seq2seq":
            batch = replace(batch, input_kind=paths.packing.layout)
        before = forward_batch(self.model, batch, paths).log_odds

        def change_with(edit: Callable[[Ints, Ints], Ints]) -> Tensor:
            """Returns how the log-odds change when `edit(tokens, mask)` is applied to the inputs and the sources."""
            sources = batch.sources
            if sources is not None:
                sources = replace(sources, tokens=edit(sources.tokens, sources.mask))
            edited = replace(batch, tokens=edit(batch.tokens, batch.mask), sources=sources)
            return forward_batch(self.model, edited, paths).log_odds - before

        # The first two examples share their source, so they change together.
        by_first = change_with(lambda tokens, _: np.concatenate([tokens[:-1] // 2, tokens[-1:]]))
        by_last = change_with(lambda tokens, _: np.concatenate([tokens[:-1], tokens[-1:] // 2]))
        is_last = torch.as_tensor(batch.targets.example_index == len(self.tokens) - 1, device=before.device)
        leaked = torch.where(is_last, by_first, by_last)
        scale = torch.where(is_last, by_last, by_first)
        assert_unaffected(self.model, leaked, scale, "the examples of a batch affect each other")
        by_padding = change_with(lambda tokens, mask: np.where(mask, tokens, self.tokens[0][0]))
        assert_unaffected(self.model, by_padding, scale, "it attends to padding")

    def _compare(self, paths: FastPaths, message: str, max_tokens: float = math.inf) -> None:
        expected, largest_logit = self._expected()
        assert_same_logprobs(self.model, self._log_odds(paths, max_tokens), expected, largest_logit, message)

    def _expected(self) -> tuple[Tensor, Tensor]:
        """Returns the plain path's log-odds and its largest logit, in the present precision."""
        is_mixed = torch.is_autocast_enabled(self.device.type)
        if is_mixed not in self._plain_results:
            largest_logit = self._plain_logits().abs().amax()
            self._plain_results[is_mixed] = self._log_odds(self.plain_paths), largest_logit
        return self._plain_results[is_mixed]

    def _examples(self, paths: FastPaths) -> list[ShiftedExample]:
        examples = []
        for index, (tokens, source) in enumerate(zip(self.tokens, self.sources, strict=True)):
            # The shared prefix starts without targets, so that it can come from the KV cache.
            weights = [0.0] * 3 + [1.0] * (len(tokens) - 3)
            examples.append(paths.packing.shift(Example(tokens, weights, source), index))
        return examples

    def _log_odds(self, paths: FastPaths, max_tokens: float = math.inf) -> Tensor:
        """Returns `[targets]` in the order of the examples, whatever the layout."""
        results = list(forward_examples(self.model, self._examples(paths), paths, max_tokens))
        values = torch.cat([output.log_odds for _, output in results])
        order = np.concatenate([batch.targets.example_index for batch, _ in results]).argsort(kind="stable")
        return values[torch.as_tensor(order, device=values.device)]

    def _plain_logits(self) -> Tensor:
        """Returns `[length, vocabulary]` for the first example, from the model as the user would call it."""
        ids = torch.tensor([self.tokens[0]], device=self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.seq2seq:
            inputs["decoder_input_ids"] = ids
        return logits_of(self.model, self.model(**inputs, use_cache=False, return_dict=True))[0]
