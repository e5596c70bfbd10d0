"""What earlier releases stored differently. See also `model_migrations.py` and `row_migrations.py`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steelyard.logging import warn
from steelyard.version import __version__

if TYPE_CHECKING:
    from steelyard.data.store.schema import EncodingStats

FIRST_RELEASE = "0.1.0"
_MODEL_FILES_OF_0_1 = re.compile(
    r"(model|best)/((adapter_|generation_|tokenizer_)?config\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|tokenizer\.(json|model)|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt"
    r"|spiece\.model|sentencepiece\.bpe\.model|(source|target)\.spm|(modeling|configuration|tokenization)_\w+\.py"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja)"
)
_EARLIER_RELEASES = (FIRST_RELEASE, "0.2.0")
_RECORDS = re.compile(r"config\.yaml|metrics\.jsonl|overview\.json|evals/[^/]+/step-\d{6,}\.jsonl")
_SECONDS_TO_WRITE_CARD = 30
_LOWER_IS_BETTER_IN_0_1 = re.compile("loss|perplexity|bits|error")


def release_of(state: Mapping[str, Any]) -> str:
    """Returns the release that wrote a checkpoint. The first release did not record its version."""
    return str(state.get("steelyard", FIRST_RELEASE))


def is_of_another_release(state: Mapping[str, Any]) -> bool:
    return release_of(state) != __version__


def migrated_config(values: dict[str, Any]) -> dict[str, Any]:
    # 0.1 recorded the default adapter of a mixture of experts by names that select nothing.
    if isinstance(values.get("lora_targets"), list) and "base_layer" in values["lora_targets"]:
        return values | {"lora_targets": None}
    return values


def chat_settings(config: Mapping[str, Any], file: Path) -> tuple[date, bool]:
    """Returns a run's `chat_date` and `chat_branches`, from its config and that config's file.

    0.1 recorded neither. It wrote its config on the day that the run began, and rendered each chat once.
    """
    day = date.fromtimestamp(file.stat().st_mtime)
    with suppress(ValueError):
        day = date.fromisoformat(str(config.get("chat_date")))
    return day, bool(config.get("chat_branches"))


def recorded_negatives(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the setting `negatives` for a run of an earlier release, in which its default was `tokens`."""
    versions = config.get("versions", {})
    is_earlier = versions.get("steelyard") in _EARLIER_RELEASES and config.get("negatives") == "tokens"
    return {"negatives": "tokens"} if is_earlier else {}


def migrated_settings(state: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's settings, to be compared with those that the run has `now`."""
    settings = dict(state["settings"])
    settings.setdefault("dora", now["dora"])  # a user's own DoRA was not recorded, but shows in the model's fingerprint
    if release_of(state) == FIRST_RELEASE:
        # It recorded an adapter's targets loosely. The model's fingerprint has the name of each of its weights.
        settings["lora_targets"] = now["lora_targets"]
    return settings


def has_only_target_logprobs(reference_scores: Mapping[str, Any]) -> bool:
    """Whether these are reference scores of 0.2, which kept only the log-probability of each weighted token."""
    return not any("/" in key for key in reference_scores)


def migrated_anchor_entries(logprobs: Any) -> dict[str, Any]:
    """Converts the reference scores of 0.2. They have no top tokens, only each example's own."""
    warn(
        "Steelyard 0.2 kept only the reference model's probability of each trained token. So from here on, anchor "
        "compares that token and all others taken together."
    )
    no_top_tokens = logprobs[:, None][:, :0]  # [tokens, 0]
    return {"own": logprobs, "tokens": no_top_tokens, "logprobs": no_top_tokens}


def migrated_early_stopping(state: Mapping[str, Any], lower_is_better: Callable[[str], bool]) -> dict[str, Any]:
    """Flips the sign of the best value where 0.1 wrongly preferred a higher error rate, such as `wer`."""
    watch = dict(state["watch"])
    metric = watch["metric"]
    best = watch["best_badness"]
    if release_of(state) != FIRST_RELEASE or best is None or state["settings"]["best_is"] != "auto":
        return watch
    if not lower_is_better(metric) or _LOWER_IS_BETTER_IN_0_1.search(metric.split("/")[1]):
        return watch
    warn(f"Steelyard 0.1 took the highest {metric} for the best. From here on it is the lowest.")
    return watch | {"best_badness": -best, "waited": 0}


def has_same_rows(release: str, digest: str | None, stats: "EncodingStats") -> bool:
    """Whether a set may still have the same rows, although its examples differ from those that `release` made.

    A digest of the rows decides, if there is one. Examples that the user has encoded have none, and 0.1 and 0.2
    recorded none at all. But 0.2 encoded plain text exactly as this release does, if it has no negative weight and
    gets no warning. So if such examples differ, the user has changed the rows.
    """
    if digest is not None:
        return digest == stats.rows_digest
    return release == FIRST_RELEASE or not stats.is_plain_text or bool(stats.warnings)


def warn_of_reread_rows(sets: str, release: str, *, has_digest: bool) -> None:
    message = (
        f"Steelyard {release} wrote this checkpoint, and made other tokens or weights of {sets} than this release "
        "does. The run continues with the new ones. CHANGELOG.md lists the corrections."
    )
    if not has_digest:
        message += " The checkpoint has no digest of the rows, so Steelyard cannot check whether you changed them too."
    warn(message)


def recorded_row_counts(overview: Mapping[str, Any]) -> dict[str, int]:
    """Reads how many rows each training set had, from the summary in a run's `overview.json`."""
    counts = {}
    for name, facts in overview.get("data", {}).items():
        if match := re.match(r"\d[\d,]*", facts.get("rows", "")):
            counts[name] = int(match[0].replace(",", ""))
    return counts


def has_size_as_mark(release: str, path: Path, marks: list[str]) -> bool:
    """Whether the ledger lists the file by its size alone, as 0.2 did for all files above a megabyte."""
    return release in _EARLIER_RELEASES and str(path.stat().st_size) in marks


def is_unlisted_own_file(release: str, name: str, path: Path) -> bool:
    """Whether an earlier release wrote this file without listing it: a run's records, and in 0.1 its models too."""
    if release in _EARLIER_RELEASES and _RECORDS.fullmatch(name):
        return True
    if release != FIRST_RELEASE:
        return False
    if name in ("model/README.md", "best/README.md"):
        return _is_unedited_card_of_0_1(path)
    return bool(_MODEL_FILES_OF_0_1.fullmatch(name))


def _is_unedited_card_of_0_1(path: Path) -> bool:
    """Whether a card is as 0.1 wrote it: right after the model, and ending with the libraries' versions."""
    saved_at = max((file.lstat().st_mtime for file in path.parent.iterdir() if file != path), default=0)
    is_whole = re.search(rb"(?s)fine-tuned with Steelyard.*\n +peft: \S+\s*\Z", path.read_bytes())
    return bool(is_whole) and path.stat().st_mtime < saved_at + _SECONDS_TO_WRITE_CARD
