"""Greedy search, sampling and beam search over one batch. Each row gets what it would get alone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steelyard.devices import to_device, to_host
from steelyard.example import Ints
from steelyard.generation.decoders import Decoder
from steelyard.generation.options import GenerationOptions
from steelyard.generation.processors import History
from steelyard.generation.stops import Stops

# Taking a finished row out copies the KV cache, so that waits until this share of the batch has finished.
IDLE_SHARE = 1 / 8


class Output(NamedTuple):
    text: str
    length: int  # in tokens, with the EOS
    hit_cap: bool  # whether max_new_tokens or the model's last position cut it off
    raw: str = ""  # the text with its special tokens, but for the EOS
    tokens: tuple[int, ...] = ()


class _Beam(NamedTuple):
    tokens: list[int]
    score: float = 0.0
    parent: int = 0  # among the row's beams before the last token


class RowSearch:
    """The search of one prompt. `prompt` is what the decoder starts from."""

    def __init__(self, prompt: Ints, options: GenerationOptions, stops: Stops, seed: Sequence[int]) -> None:
        self.prompt, self.options, self.max_new_tokens = prompt, options, options.max_new_tokens(len(prompt))
        self.stops = stops
        self.random = np.random.RandomState(seed) if options["do_sample"] else None
        self.beams = [_Beam([])]
        self.output: Output | None = None
        self._ended: list[_Beam] = []  # the best first

    @property
    def tokens(self) -> list[int]:
        """Those of the best beam so far."""
        return self.beams[0].tokens

    def extend(self, candidates: Sequence[tuple[float, int, int]]) -> None:
        """Advances the beams. `candidates` are the best continuations, best first: a total score, a beam, a token."""
        num_beams, length = self.options["num_beams"], len(self.beams[0].tokens) + 1
        running = []
        for rank, (score, parent, token) in enumerate(candidates):
            beam = _Beam([*self.beams[parent].tokens, token], score, parent)
            is_last = length >= self.max_new_tokens or token in self.options.eos_tokens
            if not is_last and not self.stops.is_reached(beam.tokens):
                running.append(beam)
            elif rank < num_beams and (score > -np.inf or not rank):
                self._ended.append(beam._replace(score=score / length ** self.options["length_penalty"]))
            if len(running) == num_beams:
                break
        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[:num_beams]
        if not running or self._is_done(running[0], length):
            self.output = self._output(self._ended[0].tokens)
        # A row keeps its number of beams, even where that takes beams that can never win.
        spare = (running or [beam])[0]._replace(score=-np.inf)
        self.beams = (running + [spare] * num_beams)[:num_beams]

    def output_so_far(self) -> Output:
        return self._output(self.beams[0].tokens)

    def _is_done(self, best: _Beam, length: int) -> bool:
        """Applies transformers' stopping rule, which by default takes a beam's current length for its final one."""
        early, penalty = self.options["early_stopping"], self.options["length_penalty"]
        if len(self._ended) < self.options["num_beams"]:
            return False
        final_length = self.max_new_tokens if early == "never" and penalty > 0 else length
        return early is True or best.score / final_length**penalty <= self._ended[-1].score

    def _output(self, tokens: list[int]) -> Output:
        has_eos = tokens[-1] in self.options.eos_tokens
        text, raw = self.stops.decode(tokens[:-1] if has_eos else tokens)
        stopped = self.stops.is_reached(tokens) or (has_eos and self.options["forced_eos_token_id"] is None)
        return Output(text, len(tokens), len(tokens) == self.max_new_tokens and not stopped, raw, tuple(tokens))


def search(decoder: Decoder, logits: Tensor, rows: list[RowSearch], after_step: Callable[[int], None]) -> None:
    """Gives each row its output, from the logits of `decoder.start`. `after_step` gets the count of new tokens.

    There may be several rows for each of the decoder's prompts, side by side. They branch from it as beams do.
    """
    step = 1
    origins = np.arange(len(rows)) // (len(rows) // len(logits))  # each row's place in the decoder
    if len(rows) > len(logits):
        logits = logits[to_device(origins, logits.device)]
    while True:
        num_beams = len(logits) // len(rows)
        for row, candidates in zip(rows, _candidates(logits, rows), strict=True):
            if row.output is None:
                row.extend(candidates)
        running = [index for index, row in enumerate(rows) if row.output is None]
        after_step(step)
        if not running:
            return
        # A finished row that stays repeats its last token, and must not run past the model's positions.
        compact = len(running) <= (1 - IDLE_SHARE) * len(rows) or any(row.max_new_tokens <= step for row in rows)
        kept = running if compact else list(range(len(rows)))
        rows, step = [rows[index] for index in kept], step + 1
        places = origins[kept]
        parents = [
            place * num_beams + beam.parent for place, row in zip(places, rows, strict=True) for beam in row.beams
        ]
        tokens = [beam.tokens[-1] for row in rows for beam in row.beams]
        logits = decoder.advance(places, np.array(parents), np.array(tokens))
        origins = np.arange(len(rows))


def best_tokens(logits: Tensor, histories: Sequence[History], options: GenerationOptions) -> list[int | None]:
    """Returns the greedy token after each history, or None where the logits are not finite. It waits for the device."""
    scores, tokens = to_host(options.processors(logits.float(), histories).max(dim=1))
    return [None if is_nan else token for is_nan, token in zip(np.isnan(scores), tokens.tolist(), strict=True)]


def _candidates(logits: Tensor, rows: list[RowSearch]) -> list[list[tuple[float, int, int]]]:
    """Returns each row's candidates for `RowSearch.extend`. This is a step's one synchronisation with the device."""
    options, vocabulary = rows[0].options, logits.shape[1]
    scores = logits.float().log_softmax(-1) if options["num_beams"] > 1 else logits.float()
    histories = [History(row.prompt, beam.tokens, row.max_new_tokens) for row in rows for beam in row.beams]
    scores = options.processors(scores, histories)
    if options["num_beams"] > 1:
        so_far = np.array([[beam.score] for row in rows for beam in row.beams], dtype=np.float32)
        scores = (scores + to_device(so_far, scores.device)).view(len(rows), -1)
        count = max(2, 1 + len(options.eos_tokens)) * options["num_beams"]  # enough go on, even if each EOS is taken
        best, chosen = scores.topk(min(count, scores.shape[1]))
    elif options["do_sample"]:
        # Each row has a separate random stream, so that its sample does not depend on the batch.
        draws = np.array([[row.random.random() if row.random else 0] for row in rows], dtype=np.float32)
        cumulative = scores.softmax(-1).cumsum(-1)
        thresholds = to_device(draws, scores.device) * cumulative[:, -1:]
        thresholds = thresholds.clamp_min(torch.finfo(cumulative.dtype).tiny)
        chosen = torch.searchsorted(cumulative, thresholds).clamp_max(vocabulary - 1)
        best = scores.gather(1, chosen)
    else:
        best, chosen = scores.max(dim=1, keepdim=True)
    best_scores, indices = to_host([best, chosen])
    if np.isnan(best_scores[:, 0]).any():
        raise FloatingPointError
    return [
        [(score, *divmod(index, vocabulary)) for score, index in zip(*row, strict=True)]
        for row in zip(best_scores.tolist(), indices.tolist(), strict=True)
    ]
