"""Draws graded answers to some prompts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from steelyard.data.chat.output.parsing import Reply
from steelyard.data.prompts import PromptEncoder
from steelyard.data.rows.fields import BadRow, Row
from steelyard.data.store.table import arrays_of, meta_of, place_of
from steelyard.evals.evaluator import EvalData
from steelyard.evals.runner import Runner
from steelyard.evals.sampling.grading import Grade, Grader
from steelyard.evals.sampling.loops import loop_span
from steelyard.generation.options import writing_turns
from steelyard.generation.search import Output
from steelyard.settings.evaluation import EvalSetSettings

_TEMPERATURE_OF_LOOPS = 0.3
_JOIN_TOKENS = 4  # this many tokens at a prompt's end are enough to hold a whole character


class Answer(NamedTuple):
    reply: Reply
    output: Output


Answers = dict[int, list[Answer]]  # by the prompt's index; `time_budget` may leave some out


class Sampler:
    """Reads and tokenises the prompts once, and draws answers to them any number of times."""

    def __init__(self, data: EvalData, rows: Sequence[Row | BadRow]) -> None:
        self.settings = data.settings
        self.tokenizer = data.tokenizer
        self.grader = Grader(data.settings)
        encoder = PromptEncoder(
            data.tokenizer, data.config, data.settings, data.label_names, labels_are_signs=data.labels_are_signs
        )
        self.prompts, self.contexts = encoder.with_contexts(rows)

    def draw(self, runner: Runner, as_row: Callable[[int, Answer], dict[str, Any]] | None = None) -> Answers:
        """Generates all answers with the same settings. `as_row` makes the row that the runner's sink gets for each."""
        return self._draw(runner, self.settings, as_row)

    def draw_to_train(self, runner: Runner, as_row: Callable[[int, Answer], dict[str, Any]] | None = None) -> Answers:
        """Works like `draw`, but with `avoid_repeats` it replaces up to half of the answers with loops.

        A model loops when it takes its likeliest tokens, so the loops are sampled at a low temperature. The other
        answers at that temperature are left out, since training on them would make the model loop more.
        """
        answers = self.draw(runner, as_row)
        samples = self.settings.samples or 1
        if not self.settings.avoid_repeats or self.settings.temperature is not None or samples == 1:
            return answers
        cold = self.settings.model_copy(update={"samples": samples // 2, "temperature": _TEMPERATURE_OF_LOOPS})
        for index, more in self._draw(runner, cold, None).items():
            loops = [answer for answer in more if loop_span(answer.reply.content) or loop_span(answer.reply.reasoning)]
            answers[index][samples - len(loops) :] = loops
        return answers

    def _draw(
        self, runner: Runner, settings: EvalSetSettings, as_row: Callable[[int, Answer], dict[str, Any]] | None
    ) -> Answers:
        samples = settings.samples or 1

        def row_of(key: int, output: Output) -> dict[str, Any]:
            assert as_row is not None
            return as_row(key // samples, self._answer(key // samples, output))

        with writing_turns(self.prompts.turns):
            outputs = runner.generate(self.prompts.examples, settings, row_of if as_row else None)
        answers: Answers = {}
        for key, output in outputs.items():
            answers.setdefault(key // samples, []).append(self._answer(key // samples, output))
        return answers

    def grades(self, answers: Answers) -> Iterator[list[Grade]]:
        for index, of_prompt in answers.items():
            row = meta_of(self.prompts.examples, index)
            place = place_of(self.prompts.examples, index)
            yield [self.grader(row, place, answer.reply) for answer in of_prompt]

    def prompt_ending(self, index: int) -> list[int]:
        """Returns the last tokens of a prompt that the model continues. For an encoder-decoder, there are none."""
        prompt = arrays_of(self.prompts.examples, index)
        return [] if prompt.source else prompt.tokens[-_JOIN_TOKENS:].tolist()

    def _answer(self, index: int, output: Output) -> Answer:
        if turn := self.prompts.turns[index]:
            return Answer(turn.parse(output.raw) or Reply(output.text), output)
        # SentencePiece decodes a first word without its space, which is then missing after the prompt.
        text = output.text
        ending = self.prompt_ending(index)
        if ending and text and not text.startswith(" "):
            joined = self.tokenizer.decode([*ending, output.tokens[0]])
            if joined.removeprefix(self.tokenizer.decode(ending)).startswith(" "):
                text = f" {text}"
        return Answer(Reply(text), output)
