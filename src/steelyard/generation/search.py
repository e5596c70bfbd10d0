"""Greedy search, sampling and beam search over one batch. Each prompt gets the output that it would get alone."""

from collections.abc import Callable, Sequence
from itertools import chain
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

# Removing a finished sequence copies the KV cache, so none is removed until this share of the batch has finished.
IDLE_SHARE = 1 / 8


class Output(NamedTuple):
    text: str
    length: int  # in tokens, with the EOS
    hit_cap: bool  # whether max_new_tokens or the model's last position cut it off
    raw: str = ""  # the text with all its special tokens except the EOS
    tokens: tuple[int, ...] = ()


class Candidate(NamedTuple):
    """One way to continue a beam."""

    score: float  # of the whole beam with this token
    beam: int
    token: int


class _Beam(NamedTuple):
    tokens: list[int]
    score: float = 0.0
    parent: int = 0  # its index among the search's beams before the last token


class Search:
    """The search for one output of one prompt. `prompt` holds the tokens that the decoder starts from."""

    def __init__(self, prompt: Ints, options: GenerationOptions, stops: Stops, seed: Sequence[int]) -> None:
        self.prompt = prompt
        self.options = options
        self.max_new_tokens = options.max_new_tokens(len(prompt))
        self.stops = stops
        self.random = np.random.RandomState(seed) if options["do_sample"] else None
        self.beams = [_Beam([])]
        self.output: Output | None = None
        self._ended: list[_Beam] = []  # the best first

    @property
    def tokens(self) -> list[int]:
        """The tokens of the best beam so far."""
        return self.beams[0].tokens

    def extend(self, candidates: Sequence[Candidate]) -> None:
        """Advances the beams by one token. `candidates` are the best continuations, the best first."""
        num_beams = self.options["num_beams"]
        length = len(self.tokens) + 1
        running = []
        for position, (score, parent, token) in enumerate(candidates):
            beam = _Beam([*self.beams[parent].tokens, token], score, parent)
            is_last = length >= self.max_new_tokens or token in self.options.eos_tokens
            if not is_last and not self.stops.is_reached(beam.tokens):
                running.append(beam)
            elif position < num_beams and (score > -np.inf or position == 0):
                self._ended.append(beam._replace(score=score / length ** self.options["length_penalty"]))
            if len(running) == num_beams:
                break
        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[:num_beams]
        if not running or self._is_done(running[0], length):
            self.output = self._output(self._ended[0].tokens)
        # The batch needs the same number of beams from each search, so beams that can never win fill the gaps.
        any_beam = running[0] if running else beam
        spare = any_beam._replace(score=-np.inf)
        self.beams = running + [spare] * (num_beams - len(running))

    def output_so_far(self) -> Output:
        return self._output(self.beams[0].tokens)

    def _is_done(self, best: _Beam, length: int) -> bool:
        """Applies transformers' stopping rule, which by default takes a beam's current length for its final one."""
        early = self.options["early_stopping"]
        penalty = self.options["length_penalty"]
        if len(self._ended) < self.options["num_beams"]:
            return False
        final_length = self.max_new_tokens if early == "never" and penalty > 0 else length
        return early is True or best.score / final_length**penalty <= self._ended[-1].score

    def _output(self, tokens: list[int]) -> Output:
        has_eos = tokens[-1] in self.options.eos_tokens
        text, raw = self.stops.decode(tokens[:-1] if has_eos else tokens)
        stopped = self.stops.is_reached(tokens) or (has_eos and self.options["forced_eos_token_id"] is None)
        hit_cap = len(tokens) == self.max_new_tokens and not stopped
        return Output(text, len(tokens), hit_cap, raw, tuple(tokens))


def search(decoder: Decoder, logits: Tensor, searches: list[Search], after_step: Callable[[int], None]) -> None:
    """Runs the searches to their end, from the logits of `decoder.start`. `after_step` gets the count of new tokens.

    Each of the decoder's prompts may have several searches, side by side. They branch from the prompt as beams do.
    """
    step = 1
    searches_per_prompt = len(searches) // len(logits)
    origins = np.arange(len(searches)) // searches_per_prompt  # each search's place in the decoder
    if len(searches) > len(logits):
        logits = logits[to_device(origins, logits.device)]
    while True:
        num_beams = len(logits) // len(searches)
        for each, candidates in zip(searches, _candidates(logits, searches), strict=True):
            if each.output is None:
                each.extend(candidates)
        after_step(step)
        kept = _kept_searches(searches, step)
        if not kept:
            return
        searches = [searches[index] for index in kept]
        places = origins[kept]
        parents = []
        tokens = []
        for place, each in zip(places, searches, strict=True):
            for beam in each.beams:
                parents.append(place * num_beams + beam.parent)
                tokens.append(beam.tokens[-1])
        logits = decoder.advance(places, np.array(parents), np.array(tokens))
        origins = np.arange(len(searches))
        step += 1


def _kept_searches(searches: list[Search], step: int) -> list[int]:
    """Returns the indices of the searches that stay in the batch: either all, or only those that are running."""
    running = [index for index, each in enumerate(searches) if each.output is None]
    many_are_idle = len(running) <= (1 - IDLE_SHARE) * len(searches)
    # A finished search that stays repeats its last token, and must not run past the model's positions.
    if many_are_idle or any(each.max_new_tokens <= step for each in searches):
        return running
    return list(range(len(searches)))


def best_tokens(logits: Tensor, histories: Sequence[History], options: GenerationOptions) -> list[int | None]:
    """Returns the greedy token after each history, or None where the logits are not finite. It waits for the device."""
    scores, tokens = to_host(options.processors(logits.float(), histories).max(dim=1))
    return [None if is_nan else token for is_nan, token in zip(np.isnan(scores), tokens.tolist(), strict=True)]


def _candidates(logits: Tensor, searches: list[Search]) -> list[list[Candidate]]:
    """Returns each search's candidates. This is the only synchronisation with the device in a step."""
    options = searches[0].options
    vocabulary = logits.shape[1]
    scores = logits.float()
    if options["num_beams"] > 1:
        scores = scores.log_softmax(-1)
    histories = []
    for each in searches:
        histories += [History(each.prompt, beam.tokens, each.max_new_tokens) for beam in each.beams]
    scores = options.processors(scores, histories)

    if options["num_beams"] > 1:
        best, chosen = _best_of_beams(scores, searches)
    elif options["do_sample"]:
        best, chosen = _sampled(scores, searches)
    else:
        best, chosen = scores.max(dim=1, keepdim=True)
    best_scores, best_indices = to_host([best, chosen])
    if np.isnan(best_scores[:, 0]).any():
        raise FloatingPointError

    candidates = []
    for totals, indices in zip(best_scores.tolist(), best_indices.tolist(), strict=True):
        pairs = zip(totals, indices, strict=True)
        candidates.append([Candidate(total, index // vocabulary, index % vocabulary) for total, index in pairs])
    return candidates


def _best_of_beams(logprobs: Tensor, searches: list[Search]) -> tuple[Tensor, Tensor]:
    """Returns each search's best total scores, and their indices as `beam * vocabulary + token`."""
    options = searches[0].options
    beams = chain.from_iterable(each.beams for each in searches)
    so_far = np.array([[beam.score] for beam in beams], dtype=np.float32)
    totals = (logprobs + to_device(so_far, logprobs.device)).view(len(searches), -1)
    # Enough candidates must go on even if every beam's best tokens are all the EOS tokens.
    count = max(2, 1 + len(options.eos_tokens)) * options["num_beams"]
    return totals.topk(min(count, totals.shape[1]))


def _sampled(scores: Tensor, searches: list[Search]) -> tuple[Tensor, Tensor]:
    """Samples a token for each search, and returns the scores and the tokens, both `[searches, 1]`."""
    # Each search has a separate random stream, so that its sample does not depend on the batch.
    draws = np.array([[each.random.random() if each.random else 0] for each in searches], dtype=np.float32)
    cumulative = scores.softmax(-1).cumsum(-1)
    thresholds = to_device(draws, scores.device) * cumulative[:, -1:]
    thresholds = thresholds.clamp_min(torch.finfo(cumulative.dtype).tiny)
    tokens = torch.searchsorted(cumulative, thresholds).clamp_max(scores.shape[1] - 1)
    return scores.gather(1, tokens), tokens
