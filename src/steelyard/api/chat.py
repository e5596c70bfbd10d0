"""A conversation with a model, which is prompted in the same way as in its training run."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

from steelyard.api.arguments import ModelArguments
from steelyard.data.prompts import PromptEncoder
from steelyard.data.rows.fields import Row
from steelyard.data.rows.templates import Template
from steelyard.errors import SteelyardError
from steelyard.evals.predictions import prediction_set
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.evals.running import run_set
from steelyard.generation.options import writing_turns
from steelyard.generation.search import Output
from steelyard.model import introspect
from steelyard.settings.base import part_of
from steelyard.settings.evaluation import EvalSetSettings, EvaluateSettings
from steelyard.settings.fast_paths import switched

_UNFINISHED_CHARACTER = "\ufffd"  # a tokenizer decodes to this while some bytes of a character are still missing


class Chat:
    """Answers one message after another.

    Attributes:
        columns: The fields of each message. They are the columns in the prompt template, or else just `prompt`.
        is_conversation: Whether the model sees the earlier messages. Otherwise each message is answered separately.
        system: The system message, if there is one.
    """

    def __init__(self, call: ModelArguments, system: str | None) -> None:
        self._call = call
        settings = call.parse(EvaluateSettings, [], predicts=True)
        systems = None  # the system messages of the run's chats; earlier releases did not record them
        if call.saved and call.origin.brings_settings and call.saved.run:
            systems = call.saved.run.overview.get("chat_systems")
        uses_template = settings.chat
        if uses_template is None and settings.prompt is None:
            has_template = bool(settings.chat_template or call.tokenizer.chat_template)
            had_no_chats = systems == []
            uses_template = has_template and not had_no_chats
        self.is_conversation = bool(uses_template) and settings.prompt is None and settings.label_column is None
        if system is None and uses_template and systems and len(systems) == 1:
            system = systems[0]
        if system and not uses_template:
            raise SteelyardError("system needs a chat template, and this model is prompted without one. Set chat.")
        self.system = system
        paths = Template(settings.prompt, "prompt", {}).paths if settings.prompt else []
        self.columns = list(dict.fromkeys(paths)) or ["prompt"]
        self._settings = settings.model_copy(update={"progress": False})
        self._messages: list[dict[str, Any]] = []

    def reset(self) -> None:
        self._messages = []

    def answer(self, fields: Mapping[str, str], write: Callable[[str], None]) -> None:
        """Passes the reply to `write` piece by piece.

        If the reply fails or is interrupted, neither it nor the message is added to the conversation.
        """
        row: dict[str, Any] = {"system": self.system, **fields} if self.system else dict(fields)
        if self._settings.labels and not self._settings.text_metrics:
            write(self._class_of(row))
        elif self.is_conversation:
            opening = [{"role": "system", "content": self.system}] if self.system else []
            messages = [*(self._messages or opening), {"role": "user", "content": fields["prompt"]}]
            reply = self._generate({"messages": messages}, write)
            self._messages = [*messages, {"role": "assistant", "content": reply}]
        else:
            self._generate(row, write)

    def _class_of(self, row: dict[str, Any]) -> str:
        call = self._call
        eval_set = prediction_set([row], call.tokenizer, call.config, self._settings, call.inherited)
        evaluation = run_set(call.model, call.tokenizer, eval_set, self._settings).evaluation
        assert evaluation is not None
        ((_, results),) = evaluation.row_results()
        prediction = results["prediction"]
        return f"{prediction} ({results['probabilities'][prediction]:.0%})"

    def _generate(self, row: dict[str, Any], write: Callable[[str], None]) -> str:
        """Streams the output, and returns the reply's content."""
        call = self._call
        settings = self._settings
        if "seed" not in call.given:
            settings = settings.model_copy(update={"seed": secrets.randbits(32)})
        set_settings = part_of(settings, EvalSetSettings)
        encoder = PromptEncoder(call.tokenizer, call.config, set_settings, {})
        examples, _, turns = encoder([Row(row, "the message")])
        turn = turns[0]
        config = introspect.transformer_of(call.model).generation_config
        stop_strings = settings.stop_strings or getattr(config, "stop_strings", None) or []
        stream = _Stream(write, held_back=max(map(len, stop_strings), default=1) - 1)

        def text_of(output: Output) -> str:
            return output.raw if turn and turn.parser.needs_special_tokens else output.text

        with evaluation_mode(call.model), switched(settings.fast_paths), writing_turns(turns):
            runner = Runner(call.model, call.tokenizer, "chat", settings)
            output = runner.generate(examples, set_settings, unfinished=lambda _, part: stream.update(text_of(part)))[0]
        stream.finish(text_of(output))
        reply = turn.parse(output.raw) if turn else None
        return reply.content if reply and reply.content else output.text


class _Stream:
    """Writes a text as it grows. The last `held_back` characters are delayed, in case they begin a stop string."""

    def __init__(self, write: Callable[[str], None], held_back: int) -> None:
        self._write = write
        self._held_back = held_back
        self._written = ""

    def update(self, text: str) -> None:
        settled = text.rstrip(_UNFINISHED_CHARACTER)
        settled = settled[: max(len(settled) - self._held_back, 0)]
        settled = settled.rstrip()  # the tokenizer may still remove a space, if punctuation follows
        if settled.startswith(self._written):
            self.finish(settled)

    def finish(self, text: str) -> None:
        if new := text[len(self._written) :]:
            self._write(new)
            self._written = text
