"""Generation in fp32, against `model.generate` on batches sorted by length, at its best batch size.

flan-t5-small summarises, and SmolLM2 answers GSM8K's questions. Everyone is timed from text to text, after the same
few rows to warm up.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

import steelyard as sy
from benchmarks.harness import MODEL, Turn, json_lines, memory_mb
from benchmarks.quality import summaries

# The peers to try: a batch size of `model.generate`, or Steelyard with `drafts` off, or transformers' prompt lookup.
PEERS = {
    "greedy": "12,24,48",
    "greedy-again": "12,24,48",
    "gsm8k-answers": "no-drafts",
    "samples": "2,4",
    "beams": "12,24",
    "shared-prefix": "8,16",
}
_ABSTRACTS = 48
_PROMPTS = 16
_SHOTS = 8
_PREFIX_TOKENS = 579
_LONG_PROMPT_TOKENS = 200
_NEW_TOKENS = 32
_ANSWER_TOKENS = 128
_LOOKUP_TOKENS = 10
_STEPS_BETWEEN_EVALUATIONS = 5
# Steelyard uses its packed T5 decoder on a batch with at least 32 tokens of padding for each source, on average.
# Sources that repeat a sentence this many times have about twice that. The shortest is still over 20% as long as the
# longest, which it must be to share its batch.
_WARM_UP_REPEATS = (5, 7, 9, 16)


@dataclass(frozen=True)
class Work:
    model: str
    rows: list[dict[str, Any]]
    data_settings: dict[str, Any]
    new_tokens: int
    beams: int = 1
    samples: int = 1
    training_rows: list[dict[str, Any]] = field(default_factory=list)  # for the steps between two evaluations

    @property
    def warm_up(self) -> "Work":
        """A few rows, on which Steelyard makes its checks of the model before the clock starts."""
        texts = [f"The day was warm, and the night was {word}" for word in ("cold", "long")]
        if self.model == summaries.MODEL:
            # Each decoder is checked when it is first used. These texts make a batch for the packed decoder, and the
            # two short ones make a batch for the padded decoder.
            texts += [" ".join([texts[0]] * repeats) for repeats in _WARM_UP_REPEATS]
        rows = [{"source": text, "target": ["Warm."], "prompt": text} for text in texts]
        return replace(self, rows=rows, new_tokens=4)


class Written(NamedTuple):
    seconds: list[float]
    texts: list[str]
    peak_mb: float
    passes: int  # of the decoder, in the last turn


def work_named(name: str, data: Path) -> Work:
    if name in ("greedy", "greedy-again", "beams"):
        rows = json_lines(data / "scitldr" / "dev.jsonl")[:_ABSTRACTS]
        work = Work(summaries.MODEL, rows, summaries.DATA_SETTINGS, summaries.NEW_TOKENS)
        if name == "beams":
            return replace(work, beams=4)
        if name == "greedy-again":
            return replace(work, training_rows=json_lines(data / "scitldr" / "train.jsonl"))
        return work
    if name == "samples":
        return Work(MODEL, _long_prompts(data), {}, _NEW_TOKENS, samples=8)
    questions = [row["question"] for row in json_lines(data / "gsm8k" / "test.jsonl")[:_PROMPTS]]
    if name == "gsm8k-answers":
        rows = [{"prompt": f"Question: {question}\nAnswer:"} for question in questions]
        return Work(MODEL, rows, {}, _ANSWER_TOKENS)
    prefix = _few_shot_prefix(data)
    return Work(MODEL, [{"prompt": prefix + question} for question in questions], {}, _NEW_TOKENS)


def _long_prompts(data: Path) -> list[dict[str, Any]]:
    """Returns the first abstracts that are long enough, all cut to the same number of tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = []
    for row in json_lines(data / "scitldr" / "dev.jsonl"):
        tokens = tokenizer.encode(" ".join(row["source"]))
        if len(tokens) >= _LONG_PROMPT_TOKENS:
            rows.append({"prompt": tokenizer.decode(tokens[:_LONG_PROMPT_TOKENS])})
    return rows[:_PROMPTS]


def _few_shot_prefix(data: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    shots = json_lines(data / "gsm8k" / "train.jsonl")[:_SHOTS]
    text = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in shots)
    tokens = tokenizer.encode(text)[: _PREFIX_TOKENS - 1]  # the newline is the last token
    return tokenizer.decode(tokens) + "\n"


def prompt_tokens(work: Work) -> list[list[int]]:
    tokens = AutoTokenizer.from_pretrained(work.model)([row["prompt"] for row in work.rows])["input_ids"]
    return tokens * work.samples


def sorted_generate(model: Any, tokenizer: Any, peer: str, work: Work) -> list[str]:
    """Calls `model.generate` on batches sorted by length, and returns the texts in the order of the rows."""
    seq2seq = model.config.is_encoder_decoder
    if seq2seq:
        prompts = [example.source for example in sy.encode(work.rows, tokenizer, model=model, **work.data_settings)]
    else:
        prompts = tokenizer([row["prompt"] for row in work.rows])["input_ids"]
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "left"
    settings = {"max_new_tokens": work.new_tokens, "num_beams": work.beams}
    if work.samples > 1:
        settings |= {"do_sample": True, "num_return_sequences": work.samples}
    if peer == "lookup":
        settings["prompt_lookup_num_tokens"] = _LOOKUP_TOKENS
        batch_size = 1  # prompt lookup takes one prompt at a time
    else:
        batch_size = int(peer)

    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    texts = {}  # by the prompt's index and the sample's number
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        batch = tokenizer.pad({"input_ids": [prompts[index] for index in indices]}, return_tensors="pt")
        tokens = model.generate(**batch.to(model.device), **settings)
        if not seq2seq:  # a causal model's output begins with its prompt
            tokens = tokens[:, batch["input_ids"].shape[1] :]
        keys = product(indices, range(work.samples))
        texts.update(zip(keys, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
    return [texts[key] for key in sorted(texts)]


def steelyard_generate(model: Any, tokenizer: Any, work: Work, **settings: Any) -> list[str]:
    settings |= {"max_new_tokens": work.new_tokens, "progress": False, **work.data_settings}
    if work.samples > 1:
        return [row["completion"] for row in sy.sample(model, tokenizer, work.rows, samples=work.samples, **settings)]
    return sy.generate(model, tokenizer, work.rows, num_beams=work.beams, **settings)


def best_peer(work: Work, peers: Sequence[str]) -> str:
    """Times each peer once, and returns the fastest."""
    if len(peers) == 1:
        return peers[0]
    model, tokenizer = sy.load(work.model, precision="fp32")

    def seconds(peer: str) -> float:
        sorted_generate(model, tokenizer, peer, work.warm_up)
        start = time.perf_counter()
        sorted_generate(model, tokenizer, peer, work)
        return time.perf_counter() - start

    return min(peers, key=seconds)


def run_steelyard(work: Work, turn: Turn) -> Written:
    model, tokenizer = sy.load(work.model, precision="fp32")
    return _in_turns(model, partial(steelyard_generate, model, tokenizer), work, turn)


def run_peer(work: Work, peer: str, turn: Turn) -> Written:
    model, tokenizer = sy.load(work.model, precision="fp32")
    if peer == "no-drafts":
        write = partial(steelyard_generate, model, tokenizer, fast_paths="drafts=off")
    else:
        write = partial(sorted_generate, model, tokenizer, peer)
    return _in_turns(model, write, work, turn)


def during_training(work: Work, peer: str, evaluations: int) -> tuple[Written, Written]:
    """Times a run's evaluations after the first. After each, the peer generates with the same model."""
    model, tokenizer = sy.load(work.model, precision="fp32")
    passes = counting_passes(model)
    ours: list[Written] = []
    theirs: list[Written] = []

    # Each evaluation calls these three in order. The run needs a number from each, which is not used.
    def clear_passes(*_: Any) -> float:
        passes.clear()
        return 0

    def record_ours(predictions: list[str], _: Any) -> float:
        ours.append(Written([], predictions, memory_mb(), len(passes)))
        return 0

    def time_peer(*_: Any) -> float:
        if len(ours) == 1:  # the first evaluation is not timed, so the peer only warms up
            sorted_generate(model, tokenizer, peer, work.warm_up)
            return 0
        passes.clear()
        start = time.perf_counter()
        texts = sorted_generate(model, tokenizer, peer, work)
        theirs.append(Written([time.perf_counter() - start], texts, memory_mb(), len(passes)))
        return 0

    result = sy.train(
        model,
        tokenizer,
        work.training_rows,
        evals={"clear": clear_passes, "val": {"data": work.rows, "metrics": record_ours}, "peer": time_peer},
        max_steps=evaluations * _STEPS_BETWEEN_EVALUATIONS,
        eval_every=_STEPS_BETWEEN_EVALUATIONS,
        batch_size=8,
        max_new_tokens=work.new_tokens,
        precision="fp32",
        progress=False,
        **work.data_settings,
    )
    our_seconds = [line["val/seconds"] for line in result.history[1:] if "val/seconds" in line]
    their_seconds = [written.seconds[0] for written in theirs]
    return ours[-1]._replace(seconds=our_seconds), theirs[-1]._replace(seconds=their_seconds)


def counting_passes(model: Any) -> list[int]:
    """Returns a list that grows by one item with each forward pass of the decoder."""
    passes: list[int] = []
    first_layer = model.decoder.block[0] if model.config.is_encoder_decoder else model.model.layers[0]
    first_layer.register_forward_pre_hook(lambda *_: passes.append(1))
    return passes


def _in_turns(model: Any, write: Callable[[Work], list[str]], work: Work, turn: Turn) -> Written:
    passes = counting_passes(model)
    write(work.warm_up)
    turn()
    for _ in range(turn.rounds):
        passes.clear()
        texts = write(work)
        turn()
    return Written(turn.seconds, texts, memory_mb(), len(passes))
