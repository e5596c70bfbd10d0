"""Turns sampled answers into rows that train as they are, with no template and no further setting."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from steelyard.data.chat.messages import Conversation, Message
from steelyard.data.chat.output.parsing import Reply
from steelyard.data.formats.base import format_fields
from steelyard.data.reading import EDITED
from steelyard.data.rows.fields import Fields, RowError, plain_name
from steelyard.data.rows.templates import template_columns
from steelyard.data.rows.values import as_weight
from steelyard.data.store.table import meta_of, place_of
from steelyard.data.weights.marks import MARK_KEYS
from steelyard.errors import SteelyardError, counted
from steelyard.evals.sampling.editing import without_phrases
from steelyard.evals.sampling.grading import Grade, GradingFailed, good_samples
from steelyard.evals.sampling.sampler import Answer, Answers, Sampler
from steelyard.logging import warn
from steelyard.settings.evaluation import EvalSetSettings

DEFAULT_SAMPLES = 8
# These columns say how the row's own answer is trained, or have become a part of the prompt.
_ANSWER_MARKS = {*MARK_KEYS, "spans"} - {"weight", "label"}
_LEFT_OUT = {*_ANSWER_MARKS, "system", "history", "tools", "functions", "chat_template_kwargs"}
_RESULTS = ("reward", "hit_cap", EDITED)


def for_sampling(settings: EvalSetSettings) -> EvalSetSettings:
    """Fills in the defaults of `sample` and of training, which differ from those of an evaluation."""
    changes: dict[str, Any] = {"samples": settings.samples or DEFAULT_SAMPLES}
    if settings.do_sample is None:
        changes["do_sample"] = True
    return settings.model_copy(update=changes)


class SampleRows:
    """Makes the rows of a sampler's answers."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._examples = sampler.prompts.examples
        self._renamed = {*format_fields(), *_RESULTS, "label", "contents"} - {"text"}
        if "weight" in template_columns(sampler.settings):  # it is then a part of the prompt's text
            self._renamed.add("weight")
        if None in sampler.contexts:
            place = place_of(self._examples, sampler.contexts.index(None))
            raise SteelyardError(f"{place} is tokenised already, and samples are made of text. Give its prompt.")

    def graded(self, answers: Answers) -> list[dict[str, Any]]:
        """Grades the answers. If the user's function fails, the error holds their rows.

        An answer from which the avoided phrases can be cut gets the column `EDITED`.
        """
        try:
            all_grades = list(self._sampler.grades(answers))
        except GradingFailed as error:
            ungraded = []
            for index, of_prompt in answers.items():
                ungraded += [self.ungraded(index, answer) for answer in of_prompt]
            error.rows = ungraded
            raise
        rows = []
        without_good = []
        for (index, of_prompt), grades in zip(answers.items(), all_grades, strict=True):
            verdicts = good_samples(grades)
            for answer, grade, is_good in zip(of_prompt, grades, verdicts, strict=True):
                rows.append(self.row(index, answer.reply, answer.output.hit_cap, grade, is_good=is_good))
                if text := self._edited(answer.reply, grade):
                    rows[-1][EDITED] = text
            if not any(verdicts) and not any(EDITED in row for row in rows[-len(verdicts) :]):
                without_good.append(index)
        if without_good:
            self._warn_of_no_good_sample(answers, without_good)
        return rows

    def _warn_of_no_good_sample(self, answers: Answers, indices: list[int]) -> None:
        first = indices[0]
        remedy = "samples or temperature"
        if any(answer.output.hit_cap and not answer.reply.content for answer in answers[first]):
            remedy = "max_new_tokens, which ended answers before their reply began"
        warn(
            f"{len(indices):,} of {counted(len(answers), 'prompt')} had no good sample (the first: "
            f"{place_of(self._examples, first)}). To find some, raise {remedy}."
        )

    def ungraded(self, index: int, answer: Answer) -> dict[str, Any]:
        return self._prompt_and_answer(index, answer.reply, []) | {"hit_cap": answer.output.hit_cap}

    def row(self, index: int, reply: Reply, hit_cap: bool, grade: Grade, *, is_good: bool) -> dict[str, Any]:
        """Makes an answer's row. A negative row with spans is bad only in those, and one without is bad as a whole."""
        row = self._prompt_and_answer(index, reply, grade.spans)
        return row | {"reward": grade.reward, "negative": not is_good, "hit_cap": hit_cap}

    def _edited(self, reply: Reply, grade: Grade) -> str | None:
        """Returns an answer without its avoided phrases, if no reward function says which answers are good.

        The answers that happen to lack a phrase are often of another kind, such as refusals. Trained on those alone,
        a model would trade its habit for them.
        """
        grader = self._sampler.grader
        if grader.function or not grade.spans or grade.has_loop or reply.reasoning or reply.tool_calls:
            return None
        text = without_phrases(reply.content, grade.spans)
        if text and grader({}, "", Reply(text)).is_clean:
            return text
        return None

    def _prompt_and_answer(self, index: int, reply: Reply, spans: Sequence[tuple[int, int]]) -> dict[str, Any]:
        row = self._own_columns(meta_of(self._examples, index))
        # Penalising the rest of a word would teach the model to break it off, as in "Absol!" for "Absolutely!".
        marks = [{"start": start, "end": end, "weight": -1.0, "word_starts": True} for start, end in spans]
        context = self._sampler.contexts[index]
        if not isinstance(context, Conversation):
            return row | {
                "prompt": self._as_continued(index, str(context)),
                "completion": reply.content,
                "spans": marks,
            }

        row["prompt"] = list(map(_as_dict, context.messages))
        if context.tools:
            row["tools"] = context.tools
        variables = self._sampler.settings.chat_template_kwargs | context.template_kwargs
        if variables:
            row["chat_template_kwargs"] = variables
        if not reply.reasoning and not reply.tool_calls:
            return row | {"completion": reply.content, "spans": marks}
        message: dict[str, Any] = {"role": "assistant", "content": reply.content, "spans": marks}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = reply.tool_calls
        return row | {"completion": [message]}

    def _own_columns(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Keeps the prompt's columns. Any that would be mistaken for a part of the new row gets the prefix `input_`."""
        columns = {}
        for name, value in given.items():
            plain = plain_name(name)
            if plain not in _LEFT_OUT and (plain != "prompt" or self._sampler.settings.prompt):
                columns[f"input_{name}" if plain in self._renamed else name] = value
        fields = Fields(columns)
        if fields.has("weight"):
            with suppress(RowError):  # training will report a weight that is not valid
                # The sign describes the row's own answer, and would turn a good sample into a bad one.
                columns[fields.key("weight")] = abs(as_weight(fields.get("weight"), "weight"))
        return columns

    def _as_continued(self, index: int, prompt: str) -> str:
        """Removes the trailing spaces of a prompt that the model was not given, since its answer begins with them."""
        ending = self._sampler.prompt_ending(index)
        if not ending or prompt == prompt.rstrip():
            return prompt
        given = self._sampler.tokenizer.decode(ending)
        if not given.strip():
            return prompt
        spaces = len(given) - len(given.rstrip())
        return prompt[: len(prompt.rstrip()) + spaces]


def _as_dict(message: Message) -> dict[str, Any]:
    result: dict[str, Any] = {**message.extras, "role": message.role, "content": message.text, **message.reasoning}
    if message.calls:
        result["tool_calls"] = message.calls
    return result
