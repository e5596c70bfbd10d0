"""`inspect`: shows the tokens and weights that training and evaluation would see, without a model's weights."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.targets import shift
from steelyard.data.readers.mixture import named_sets
from steelyard.data.readers.opening import open_reader
from steelyard.data.store.table import Examples, columns_of, place_of
from steelyard.distributed.process_group import ALONE
from steelyard.errors import SteelyardError, counted
from steelyard.evals.auto_kind import asks_for_generation
from steelyard.evals.evaluators.choices import ChoiceEvaluator
from steelyard.evals.sets import EvalSet, prepare_eval_sets
from steelyard.logging import warn
from steelyard.report import terminal
from steelyard.report.summary import summary_facts
from steelyard.report.terminal import Decode, coloured, heading
from steelyard.settings.training import InspectSettings
from steelyard.training.data.encoding import EncodedSet, encode_sets
from steelyard.training.data.prompts import samples_its_data
from steelyard.training.data.stream import StreamedSteps
from steelyard.training.data.train_data import TrainData

_MICRO_BATCH_TOKENS = 1024
_SHOWN_CHOICES = 8


class Inspection:
    """The view that `inspect` makes. A notebook shows it in colour, and `str` gives it as plain text."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts

    def __str__(self) -> str:
        return terminal.as_text(self.parts)

    def __repr__(self) -> str:
        return "<Inspection>"  # in a terminal, `inspect` has already printed the view

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self) if in_notebook() else repr(self))

    def _repr_html_(self) -> str:
        return terminal.as_html(self.parts)


def view(data: Any, evals: Any, tokenizer: Any, config: Any, settings: InspectSettings) -> Iterator[Any]:
    """Yields the parts of the view, for rich to print.

    The examples come first, because they may explain an error that a later part raises.
    """
    if data is None and not evals:
        raise SteelyardError("There is nothing to inspect. Give data, or evals.")
    encoded: dict[str, EncodedSet] = {}
    eval_sets: list[EvalSet] = []
    if data is not None:
        encoded, eval_sets = read_data(data, evals, tokenizer, config, settings)
    decode = tokenizer.decode
    if settings.show:
        yield terminal.legend()
    for encoded_set in encoded.values():
        examples = encoded_set.examples
        yield from _examples(examples, settings.show, decode)
        first_weighted = int((columns_of(examples)["top_weight"] > 0).argmax())
        if settings.show:
            yield heading(f"What predicts what in {place_of(examples, first_weighted)}")
            yield terminal.shift_table(examples[first_weighted], decode)
    if encoded:
        train_data = TrainData(data, evals, tokenizer, config, settings, encoded)
        eval_sets += train_data.eval_sets
        yield from _first_batch_and_summaries(train_data, settings, decode)
    else:
        eval_sets += prepare_eval_sets(evals, tokenizer, config, settings)
    for eval_set in eval_sets:
        yield from _eval_set(eval_set, settings.show, decode)


def _first_batch_and_summaries(train_data: TrainData, settings: InspectSettings, decode: Decode) -> Iterator[Any]:
    examples = [shift(example, index) for index, example in enumerate(train_data.steps.step(1).examples)]
    batch = next(micro_batches(examples, Packing(), settings.micro_batch_tokens or _MICRO_BATCH_TOKENS))
    if batch.tree:
        yield heading("The prefix tree of the first micro-batch")
        yield terminal.batch_table(batch, decode)
    for name, summary in train_data.summaries.items():
        yield heading(f"Summary of {name}")
        yield terminal.table((), summary_facts(summary).items())


def read_data(
    data: Any, evals: Any, tokenizer: Any, config: Any, settings: InspectSettings, *, with_holdout: bool = True
) -> tuple[dict[str, EncodedSet], list[EvalSet]]:
    """Returns `data` encoded for training, and `data` prepared for evaluation. Either may be empty.

    It is prepared for evaluation if it has choices that training would refuse, if the run would sample answers to it,
    or if the settings ask for an evaluation and there is no other set to evaluate.
    """
    if settings.stream:
        with_length = settings.model_copy(update={"max_steps": settings.max_steps or 1})
        return StreamedSteps(data, tokenizer, config, with_length, ALONE).first_buffers, []
    if isinstance(data, Iterator):  # it may be read twice here
        reader = open_reader(data, settings)
        data = reader.holding(list(reader.rows((), settings)))
    has_other_sets = evals or settings.holdout or settings.eval_train
    wants_eval = not has_other_sets and (asks_for_generation(settings) or settings.eval_kind not in ("auto", "loss"))

    def as_eval_sets() -> list[EvalSet]:
        if type(data) is dict:
            return prepare_eval_sets(named_sets(data), tokenizer, config, settings)
        given = {"data": data, "split": settings.split} if settings.split else data
        return prepare_eval_sets({"data": given}, tokenizer, config, settings)

    if samples_its_data(data, settings):  # its answers do not exist yet
        return {}, as_eval_sets()

    without_holdout = settings.model_copy(update={"holdout": 0.0})
    try:
        encoded = encode_sets(data, tokenizer, config, settings if with_holdout else without_holdout)
    except SteelyardError:
        with suppress(SteelyardError):
            sets = as_eval_sets()
            if wants_eval or all(type(each.evaluator) is ChoiceEvaluator for each in sets):
                warn("These rows are shown as they are evaluated. With these settings, train would refuse them.")
                return {}, sets
        raise
    eval_sets = as_eval_sets() if wants_eval else []
    return encoded, eval_sets


def _eval_set(eval_set: EvalSet, count: int, decode: Decode) -> Iterator[Any]:
    # A set that also has a loss wraps its main evaluator, and keeps it in `other`.
    evaluator = getattr(eval_set.evaluator, "other", eval_set.evaluator)
    if evaluator is None:
        return
    examples = evaluator.examples
    title = f"Evaluation set {eval_set.name}"
    if isinstance(evaluator, ChoiceEvaluator):
        yield heading(f"{title}: {counted(len(evaluator.questions), 'row')}, whose choices are scored")
        for question in evaluator.questions[:count]:
            first_choices = range(min(len(question.lengths), _SHOWN_CHOICES))
            shown = sorted({*first_choices, *map(int, question.gold)})
            choices = {choice: examples[question.first + choice] for choice in shown}
            yield heading(place_of(examples, question.first))
            yield terminal.question(choices, question.gold, len(question.lengths), decode)
    elif evaluator.generates:
        yield heading(f"{title}: {counted(len(examples), 'prompt')} to generate from")
        for index in range(min(count, len(examples))):
            yield heading(place_of(examples, index))
            yield terminal.prompt(examples[index], evaluator.answers[index], decode)
    else:
        yield heading(f"{title}: {counted(len(examples), 'example')}, whose weighted tokens are scored")
        yield from _examples(examples, min(count, 1), decode)


def _examples(examples: Examples, count: int, decode: Decode) -> Iterator[Any]:
    """Shows the first examples, and makes sure that the first negative one is among them."""
    chosen = list(range(min(count, len(examples))))
    negative = np.flatnonzero(columns_of(examples)["negative"])
    if count > 1 and len(negative) and negative[0] not in chosen:
        chosen[-1] = int(negative[0])
    for position in chosen:
        yield heading(place_of(examples, position))
        yield coloured(examples[position], decode)


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
