"""Describes how a trained model is prompted. This is saved with the model, so that it can be used without its run."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, JsonValue

from steelyard.data.chat.messages import Conversation, message_of
from steelyard.data.chat.rendering import template_text
from steelyard.data.chat.sentinels import CLOSES_REASONING, OPENS_REASONING
from steelyard.data.chat.template import ChatTemplate
from steelyard.data.rows.fields import RowWarnings
from steelyard.data.store.table import Examples
from steelyard.errors import SteelyardError
from steelyard.runs.inherited import agreed_settings, settings_by_set
from steelyard.settings.base import parse
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings

USAGE_FILE = "steelyard_usage.json"
QUESTION = "Qzquestion"  # a placeholder for a user's message
_PROMPT_SETTINGS = (
    *("prompt", "completion", "label_column", "labels", "separator", "shots", "eval_kind"),
    *("chat", "chat_template_kwargs", "chat_date", "max_source_length"),
)
_ALPACA = re.compile(r"### Instruction:\n.*\n\n### Response:\n", re.DOTALL)
_READS_MESSAGES = re.compile(r"\{[{%][^}]*\bmessages\b")
_SAMPLED_EXAMPLES = 8

# What the model was trained on. `either` means both text and chats, or that the data is not known.
RowKind = Literal["text", "alpaca", "chat", "either"]


class Usage(BaseModel):
    """What the model card says about prompts. It names no file, since it is published with the model.

    Attributes:
        settings: The settings of `predict` that turn a row into a prompt. Those with default values are left out.
        set_prompts: Each training set's prompt template, if the sets have different ones.
        has_own_template: Whether the run changed the tokenizer's chat template.
        step: The step of the run at which the model was saved.
    """

    row_kind: RowKind = "either"
    settings: dict[str, JsonValue] = {}
    set_prompts: dict[str, str] = {}
    has_own_template: bool = False
    step: int | None = None

    @property
    def parsed(self) -> EvalSetSettings:
        return parse(EvalSetSettings, {name: self.settings[name] for name in _PROMPT_SETTINGS if name in self.settings})

    @property
    def may_be_chat(self) -> bool:
        return self.row_kind in ("chat", "either")

    def as_json(self) -> str:
        return json.dumps(self.model_dump(), indent=2) + "\n"


def read_usage(folder: Path) -> Usage | None:
    """Returns None for a model that another tool or an earlier release saved."""
    path = folder / USAGE_FILE
    if not path.is_file():
        return None
    try:
        return Usage.model_validate_json(path.read_bytes())
    except ValueError:
        raise SteelyardError(f"{path} is damaged. Restore it, or delete it.") from None


def usage_of_run(config: Mapping[str, Any], tokenizer: Any, sets: Iterable[Examples], step: int | None) -> Usage:
    """Works out the usage from a run's config, and from the examples that it trained on if they are available."""
    own = settings_by_set(config, "data")
    given = parse(EvalSetSettings, agreed_settings(config, own.values(), _PROMPT_SETTINGS))
    settings = given.model_dump(mode="json", exclude_defaults=True)
    if config.get("objective") == "choices" and not given.labels:
        settings["eval_kind"] = "choices"
    prompts = {name: each["prompt"] for name, each in own.items() if each.get("prompt") not in (None, given.prompt)}
    return Usage(
        row_kind=_row_kind(given, tokenizer, sets),
        settings=settings,
        set_prompts=prompts,
        has_own_template=bool(template_of_run(config) or given.chat_template_kwargs),
        step=step,
    )


def template_of_run(config: Mapping[str, Any]) -> str | None:
    """Returns the text of the chat template that the run was given, if it was given one."""
    given = agreed_settings(config, settings_by_set(config, "data").values(), ["chat_template"]).get("chat_template")
    with suppress(SteelyardError):  # a set's template is recorded by its path, and the file may be gone
        text = template_text(given)
        # The run may have been downloaded. Its config must not be able to copy an arbitrary local file into an export.
        return text if text and _READS_MESSAGES.search(text) else None
    return None


def _row_kind(settings: EvalSetSettings, tokenizer: Any, sets: Iterable[Examples]) -> RowKind:
    if settings.chat:
        return "chat"
    if settings.prompt is not None:
        return "text"
    join = _chat_join(settings, tokenizer)
    kinds: set[RowKind] = set()
    for examples in sets:
        for index in range(0, len(examples), len(examples) // _SAMPLED_EXAMPLES + 1):
            example = examples[index]
            text = tokenizer.decode(example.source or example.tokens)
            if join and join in "".join(text.split()):
                kinds.add("chat")
            elif _ALPACA.search(text):
                kinds.add("alpaca")
            else:
                kinds.add("either" if join == "" else "text")
    if len(kinds) == 1:
        return kinds.pop()
    return "text" if join is None else "either"


def _chat_join(settings: DataSettings, tokenizer: Any) -> str | None:
    """Returns the text that the chat template puts between a question and its reply, with whitespace removed.

    Returns None if there is no usable template.
    """
    with suppress(SteelyardError):
        prompt = chat_template_of(tokenizer, settings).prompt(sample_chat(), None)
        join = re.split(f"{OPENS_REASONING}|{CLOSES_REASONING}", prompt.rpartition(QUESTION)[2])[0]
        return "".join(join.split())
    return None


def chat_template_of(tokenizer: Any, settings: DataSettings) -> ChatTemplate:
    return ChatTemplate(tokenizer, None, settings, RowWarnings())


def sample_chat() -> Conversation:
    return Conversation([message_of("user", QUESTION)])
