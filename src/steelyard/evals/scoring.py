"""Runs a model over stored examples, leaving no trace."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from steelyard.batching.layouts import Batch
from steelyard.batching.micro_batches import micro_batches
from steelyard.batching.targets import ShiftedExample
from steelyard.data.dataset import Examples, arrays_of, place_of
from steelyard.devices import HALF_DTYPES, input_device, is_out_of_memory, mixed_precision, own_random_state
from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.evals.results import TokenScores
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.fast_paths import fast_paths_for
from steelyard.model.forward import FastPaths, ForwardOutput, forward_examples
from steelyard.model.memory import check_rows, micro_batch_tokens
from steelyard.model.patches import fast_forwards
from steelyard.settings.evaluation import ComputeSettings


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards the modes, the cache setting and the random states are as before."""
    device, config = input_device(model), introspect.text_config(model)
    states, use_cache = (random.getstate(), np.random.get_state()), getattr(config, "use_cache", None)
    try:
        with (
            torch.no_grad(),
            own_random_state(device),
            introspect.in_mode(model, training=False),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if use_cache is not None:
            config.use_cache = use_cache


def scores(
    model: nn.Module, examples: Examples, settings: ComputeSettings, advance: Callable[[int], object]
) -> Iterator[tuple[int, TokenScores]]:
    """Each example's index and scores, batch by batch. Call it inside `evaluation_mode`.

    The precision `auto` runs the model as it is.
    """
    model = introspect.unwrap(model)
    paths = fast_paths_for(model)
    check_precision(model, settings)
    rows = [paths.packing.shift(arrays_of(examples, i), i) for i in range(len(examples))]
    check_rows(model, rows)
    max_tokens = settings.micro_batch_tokens or micro_batch_tokens(model, training=False)
    pending = {row.example_index: row for row in rows if len(row.target)}
    while pending:
        try:
            for batch, output in _read(model, list(pending.values()), paths, max_tokens, settings.precision):
                log_odds, on_top = output.log_odds.cpu().double().numpy(), output.on_top.cpu().numpy()
                for owner, span in batch.targets.by_example():
                    del pending[owner]
                    yield owner, TokenScores(log_odds[span], on_top[span])
                    advance(1)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or fsdp.is_sharded(model):
                raise
            if max_tokens == 1:
                failed = next(micro_batches(list(pending.values()), paths.packing, 1)).targets.example_index[0]
                raise SteelyardError(
                    f"{place_of(examples, failed)} does not fit in memory by itself. Lower max_length, or set quantize."
                ) from None
            warn_once("Memory ran out while scoring, so the batches are halved.")
            max_tokens //= 2


def _read(
    model: nn.Module, rows: list[ShiftedExample], paths: FastPaths, max_tokens: int, precision: str
) -> Iterator[tuple[Batch, ForwardOutput]]:
    """The precision holds for each forward pass, and not for the caller between them."""
    batches, device = forward_examples(model, rows, paths, max_tokens), input_device(model)
    while True:
        with fast_forwards(model, precision), mixed_precision(precision, device):
            if (result := next(batches, None)) is None:
                return
        yield result


def check_precision(model: nn.Module, settings: ComputeSettings) -> None:
    if settings.precision == "fp32" and next(model.parameters()).dtype in HALF_DTYPES.values():
        raise SteelyardError("precision is fp32, but the model's weights are in half precision. Call model.float().")


def token_details(tokens: np.ndarray, scored: TokenScores, decode: Callable[[int], str]) -> list[dict[str, object]]:
    pairs = zip(tokens.tolist(), scored.logprobs.tolist(), strict=True)
    return [{"id": token, "text": decode(token), "logprob": logprob} for token, logprob in pairs]
