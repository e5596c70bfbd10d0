"""Turns rows into prompts to generate from, each with the reference texts for its output."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from steelyard.data.chat.messages import Conversation, is_chat, parse_messages
from steelyard.data.chat.replies import ChatTurn, last_turn, reference_calls, without_reasoning, written_calls
from steelyard.data.formats.base import Prompt
from steelyard.data.formats.formatter import Formatter
from steelyard.data.formats.spellings import resolve_spellings
from steelyard.data.formats.tokens import tokenized_prompt
from steelyard.data.meaning import prompt_id_of
from steelyard.data.rows.fields import BadRow, BadRows, Fields, Row, RowError, RowWarnings, fields_of
from steelyard.data.rows.templates import Template, templates_of
from steelyard.data.rows.unused import check_media
from steelyard.data.rows.values import as_answer, flag_in, is_true_or_false, unpacked
from steelyard.data.store.builder import ExamplesBuilder
from steelyard.data.store.schema import EncodingStats, TokenizedExample
from steelyard.data.store.table import Examples
from steelyard.data.tokens.inference import end_tokens_of, inferred
from steelyard.data.tokens.limits import Limits, is_seq2seq, limits_of
from steelyard.data.tokens.quoted_eos import QUOTED_EOS
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.tokens.tokenize import ExampleTokenizer, warn_of_unknown_tokens
from steelyard.data.tokens.truncation import OUTCOMES, truncate
from steelyard.data.weights.marks import take_marks
from steelyard.data.weights.pieces import ANY_ANSWER, Piece
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.settings.evaluation import EvalSetSettings

DEFAULT_NEW_TOKENS = 256
_ANSWER_FIELDS = ("completion", "chosen", "output")


class Prompts(NamedTuple):
    examples: Examples  # each prompt as tokens of weight 0, or as a source; its row is the meta
    references: list[list[str]]
    turns: list[ChatTurn | None]  # None if the prompt is not a chat


class PromptsWithContexts(NamedTuple):
    prompts: Prompts
    contexts: list[str | Conversation | None]  # each prompt before it was rendered or cut; None if it came as tokens


class _RowPrompt(NamedTuple):
    prompt: TextExample
    prompt_id: int
    reference_texts: list[str]
    turn: ChatTurn | None = None
    chat: Conversation | None = None  # the messages before that turn


def row_of_example(example: Example, place: str) -> Row:
    """Wraps an encoded example as a row that `PromptEncoder` takes."""
    return Row({**example.meta, Example: example}, place)  # type: ignore[dict-item]


class PromptEncoder:
    """Tokenises prompts for generation. A row gives the same tokens with and without a reference text."""

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        settings: EvalSetSettings,
        label_names: Mapping[str, Sequence[str]],
        *,
        labels_are_signs: bool = False,
    ) -> None:
        self._labels_are_signs = labels_are_signs and "label" not in label_names
        self.settings = settings
        self.warnings = RowWarnings()
        self.seq2seq = is_seq2seq(config)
        self.tokenize = ExampleTokenizer(tokenizer, config, with_eos=False, allow_markers=settings.allow_turn_markers)
        self._end_tokens = end_tokens_of(tokenizer)
        self.formatter = Formatter(settings, tokenizer, config, self.warnings)
        self.templates = templates_of(settings, label_names)
        self.limits = limits_of(settings, tokenizer, config)
        self._cut_length: int | None = None  # A causal model's prompt that is over the limit is cut to this length.
        if not self.seq2seq:
            longest, self._cut_length = self._prompt_lengths(tokenizer, config)
            self.limits = Limits(longest)
        self._at_each_call = "tool_calls" in settings.metrics
        self._at_last_turn = not self._at_each_call or len(settings.text_metrics) > 1

    def __call__(self, rows: Sequence[Row | BadRow]) -> Prompts:
        return self.with_contexts(rows).prompts

    def with_contexts(self, rows: Sequence[Row | BadRow]) -> PromptsWithContexts:
        builder = ExamplesBuilder()
        reference_texts = []
        turns = []
        bad = BadRows()
        contexts: list[str | Conversation | None] = []
        for row in rows:
            self.warnings.place = row.place
            try:
                fields: dict[Any, Any] = dict(fields_of(row))
                prompts = self._row_prompts(fields, fields.pop(Example, None))
                truncated = [self._truncated(self._tokenized(each.prompt)) for each in prompts]
            except RowError as error:
                bad.add(row.place, error)
                continue
            builder.add_row(row.place, fields)
            for each, kept in zip(prompts, truncated, strict=True):
                for example in kept:
                    builder.add_answer([example], each.prompt_id)
                    reference_texts.append(each.reference_texts)
                    turns.append(each.turn)
                    if each.prompt.tokenized:
                        contexts.append(None)
                    else:
                        contexts.append(each.chat or each.prompt.text)
        bad.finish(len(rows), skip=self.settings.skip_bad_rows)
        if self._at_each_call and not any(turn and turn.calls for turn in turns):
            raise SteelyardError(
                "metrics has tool_calls, but no row is a chat in which the assistant calls a tool. Give the calls as "
                "a message's tool_calls, in rows and not in examples that are already encoded."
            )
        self.warnings.emit()
        self.formatter.chat.warn_of_unused_settings(is_training=False)
        if not reference_texts:
            raise SteelyardError(f"Every prompt is over {self.limits}. Raise the limit, or change long_rows.")
        examples = builder.finish(EncodingStats(len(rows), bad.count, *self.limits))
        warn_of_unknown_tokens(examples, self.tokenize.tokenizer)
        return PromptsWithContexts(Prompts(examples, reference_texts, turns), contexts)

    def _row_prompts(self, row: Mapping[str, Any], encoded: Example | None) -> list[_RowPrompt]:
        """Lists a row's prompts. There is one, but the metric `tool_calls` adds one for each turn with a call."""
        if encoded:
            tokenized = inferred(encoded, self._end_tokens)
            prompt = tokenized_prompt(tokenized, self.formatter)
        else:
            prompt = self._prompt(row)
        reference_texts = self._reference_texts(row, prompt.references, is_encoded=encoded is not None)
        if chat := prompt.conversation:
            prompts = self._turns(chat, prompt.example, reference_texts, is_negative=self._is_negative(Fields(row)))
        elif self._at_last_turn:
            prompts = [_RowPrompt(prompt.example, prompt_id_of(prompt.example.text), reference_texts)]
        else:
            prompts = []
        if encoded and self.settings.text_metrics and any(without_reasoning(text) != text for text in reference_texts):
            self.warnings.add("An encoded example is judged with its reasoning. To judge the answer alone, give rows.")
        if not prompts:
            self.warnings.add("A row has no tool call to compare with, so it is left out.")
        return prompts

    def _turns(
        self, chat: Conversation, example: TextExample, reference_texts: list[str], *, is_negative: bool
    ) -> list[_RowPrompt]:
        last = last_turn(chat)
        template = self.formatter.chat
        prompts = []
        parser = template.parser(chat)
        indices = range(last + 1) if self._at_each_call else [last]
        for index in indices:
            is_judged = index < len(chat.messages) and not is_negative
            calls = reference_calls(chat.messages[index], parser) if is_judged else []
            if calls or (self._at_last_turn and index == last):
                context = chat.with_messages(chat.messages[:index])
                text = template.prompt(context, self._cut_length, whole_up_to=self.limits.tokens)
                contents = []
                if index == last:
                    contents = [content for content in map(without_reasoning, reference_texts) if content]
                calls_are_text = any(written_calls(content, parser) for content in contents)
                turn = ChatTurn(index, calls, parser, text, chat.tools, calls_are_text)
                prompt = replace(example, pieces=[Piece(text, 0.0)])
                prompts.append(_RowPrompt(prompt, prompt_id_of(context), contents, turn, context))
        return prompts

    def _prompt(self, row: Mapping[str, Any]) -> Prompt:
        fields = Fields(row)
        template = self.templates.get("prompt")
        resolve_spellings(fields, self.warnings, find_answers=template is None)
        check_media(fields, self.warnings, refuse=False)
        if template is None:
            prompt = self.formatter.prompt(fields)
        else:
            fields.drop(*template.columns)
            prompt = self.formatter.unanswered(template.render(row), fields)
        return prompt._replace(example=replace(prompt.example, source_inputs=self.formatter.source_inputs(fields)))

    def _reference_texts(self, row: Mapping[str, Any], from_format: list[str], *, is_encoded: bool) -> list[str]:
        """Finds a row's reference texts. `from_format` are those that the row's format has found."""
        fields = Fields(row)
        template = self.templates.get("completion")
        column = self.settings.reference_column
        if column:
            texts = _texts(Template("", "reference_column", {}).value(row, column), column)
        elif name := fields.first("references", "reference"):
            texts = _texts(fields.get(name), name)
        elif is_encoded:
            texts = from_format
        elif template and any(map(fields.has, template.columns)):
            texts = [template.render(row)]
        elif name := fields.first(*_ANSWER_FIELDS):
            texts = _texts(fields.get(name), name)
        else:
            texts = from_format
        if texts and not column and self._is_negative(fields):
            self.warnings.add("The answer of a negative row is not a reference text, so its output is not judged.")
            return []
        return [text.strip() for text in texts if text.strip()]

    def _is_negative(self, fields: Fields) -> bool:
        for template in self.templates.values():
            fields.drop(*template.columns)
        label = fields.get("label")
        negative = False
        with suppress(RowError):  # In a set that is only used for generation, these columns may mean something else.
            negative = take_marks(fields, "row").signed_weight(1.0) < 0
        return negative or (flag_in(label) is False and (self._labels_are_signs or is_true_or_false(label)))

    def _tokenized(self, prompt: TextExample) -> TokenizedExample:
        text = prompt.text
        if self.seq2seq:
            if not prompt.tokenized and not text.strip():
                raise RowError("its prompt is empty. Give the encoder some text.")
            (example,) = self.tokenize([replace(prompt, pieces=[], source=text.rstrip())])
            return replace(example, tokens=[], weights=[])
        if not prompt.tokenized and (not text or text[-1].isspace()):
            # In training, some of the trailing spaces would be in the answer's first token. Leave those out here too.
            (example,) = self.tokenize([replace(prompt, pieces=[Piece(text, 0.0), Piece(ANY_ANSWER, 1.0)])])
            tokens = example.tokens[: example.weights.index(1.0)] if 1.0 in example.weights else []
        else:
            (example,) = self.tokenize([prompt])
            tokens = example.tokens
        if not tokens:
            raise RowError("its prompt has no tokens, and the tokenizer has no BOS to start from. Give it text.")
        if not prompt.tokenized and not text.strip():
            self.warnings.add("A prompt is empty, so the model writes without one.")
        if example.quoted_eos:
            self.warnings.add(QUOTED_EOS)
        return TokenizedExample(tokens, [0.0] * len(tokens))

    def _truncated(self, example: TokenizedExample) -> list[TokenizedExample]:
        policy = self.settings.long_rows
        limit = self.limits.tokens
        bos = self.tokenize.bos
        if self.seq2seq:
            examples, outcomes = truncate(example, self.limits, policy, bos, self.tokenize.eos)
            for outcome in outcomes:
                self.warnings.add(f"A row over {self.limits.source:,} source tokens is {OUTCOMES[outcome]}.")
            return examples
        if not limit or len(example.tokens) <= limit:
            return [example]
        if policy == "error":
            remedy = "Shorten it"
            if limit == self.settings.max_length:
                remedy = "Raise max_length"
            elif self.settings.max_new_tokens:
                remedy = "Lower max_new_tokens"
            raise RowError(
                f"its prompt has {len(example.tokens):,} tokens, and there is room for {limit:,}. "
                f"{remedy}, or change long_rows."
            )
        if policy == "drop":
            self.warnings.add(f"A prompt over {limit:,} tokens is dropped.")
            return []
        self.warnings.add(f"A prompt over {limit:,} tokens loses its start.")
        kept = self._cut_length or limit
        num_bos = 1 if example.tokens[0] == bos and kept > 1 else 0
        tokens = example.tokens[:num_bos] + example.tokens[num_bos - kept :]
        return [TokenizedExample(tokens, [0.0] * kept)]

    def _prompt_lengths(self, tokenizer: Any, config: Any) -> tuple[int | None, int | None]:
        """Returns the longest prompt that a causal model takes whole, and the length to which a longer one is cut.

        A prompt that fits the model is not cut to make room for the default number of new tokens. A prompt that has
        to be cut anyway is cut enough to leave that room.
        """
        positions = limits_of(self.settings.model_copy(update={"max_length": None}), tokenizer, config).tokens
        if not positions or (self.settings.max_length or 0) > positions:
            return self.limits.tokens, self.limits.tokens
        most_new = self.settings.max_new_tokens or min(DEFAULT_NEW_TOKENS, positions // 2)
        if most_new >= positions:
            raise SteelyardError(
                f"max_new_tokens is {most_new:,}, but the model has {positions:,} positions. Lower it."
            )
        fewest_new = self.settings.max_new_tokens or min(self.settings.min_new_tokens or 1, most_new)
        longest = min(self.limits.tokens or positions, positions - fewest_new)
        return longest, min(longest, positions - most_new)


def _texts(value: Any, name: str) -> list[str]:
    """Reads one reference text or a list of them. If the value is messages, it takes the last one's text."""
    if is_chat(value) and (isinstance(value, str) or not all(isinstance(item, str | int | float) for item in value)):
        messages = [value] if isinstance(value, Mapping) else value
        return [parse_messages(messages, name, RowWarnings())[-1].text]
    # A completion that looks like a Python list may be exactly the text that the model should write.
    list_starts = ('["',) if name in _ANSWER_FIELDS else ('["', "['")
    items = value
    if isinstance(value, str) and value.startswith(list_starts):
        items = unpacked(value)
    if not isinstance(items, list | tuple):
        items = [value]
    return [as_answer(item, name) for item in items if item is not None]
