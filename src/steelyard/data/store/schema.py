"""What is stored of each example, and of the set that it belongs to.

The table has one record for each example. A list column has a value for each token, and is sliced along with the tokens
all the way to the loss. Any other column has one value for the example.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal

import pyarrow as pa

from steelyard.example import SOURCE_INPUTS, trainable_weights

MASKS = ("shared", "syntax")
MAX_PARTS = 64
SCHEMA = pa.schema(
    {
        "tokens": pa.large_list(pa.int32()),
        "weights": pa.large_list(pa.float64()),
        # A mask is empty where it marks nothing. It marks only negative tokens.
        "shared": pa.large_list(pa.uint8()),  # 1 for as long as bad text is identical to good text
        "syntax": pa.large_list(pa.uint8()),  # 1 on the EOS, end markers and template syntax, which good text needs too
        "parts": pa.large_list(pa.uint8()),  # 0, or the number of a token's named part; empty if it has none
        "source": pa.large_list(pa.int32()),  # empty for a causal model
        **dict.fromkeys(SOURCE_INPUTS, pa.large_list(pa.int8())),  # empty where the row has none
        "row": pa.int64(),  # counted from 0; a row may make several examples
        "answer": pa.int64(),  # counted from 0; a pair's row has two, and each may make several examples
        "reward_group": pa.int64(),  # the same for rollouts whose rewards were compared; else -1
        "chat": pa.int64(),  # the same for the branches of a chat, which follow each other; else -1
        "digest": pa.uint64(),  # of the source and the tokens
        "prompt_id": pa.uint64(),  # a digest of the answer's context, or 0
        "answer_start": pa.int32(),  # the example's length if it holds nothing of the answer
        "is_inferred": pa.bool_(),  # the row did not say where its answer starts
        "is_cut": pa.bool_(),  # it was too long, and may have lost some of its context
        "stops": pa.bool_(),  # whether an EOS or an end marker is trained
        "exact_weights": pa.bool_(),
        "is_wholly_bad": pa.bool_(),  # its answer is bad as a whole, and not in marked spans
    }
)

Skipped = tuple[Literal["shared", "syntax", "context"], ...]


@dataclass(slots=True)
class TokenizedExample:
    """An example on its way into the table. Its fields are those of `SCHEMA`."""

    tokens: list[int]
    weights: list[float]
    answer_start: int = 0
    end_tokens: Collection[int] = ()  # those that end its turns
    source: list[int] | None = None
    source_inputs: dict[str, list[int]] = field(default_factory=dict)
    syntax: list[bool] = field(default_factory=list)
    shared: list[bool] = field(default_factory=list)  # set only if the example has been stored before
    parts: list[int] = field(default_factory=list)
    exact_weights: bool = False  # the user has set each token's weight and sign, so none is masked
    is_wholly_bad: bool = False
    is_inferred: bool = False
    is_cut: bool = False
    quoted_eos: int = 0  # how often its text quotes the EOS; those quotes are tokenised as text
    inner_eos: int = 0  # how many EOS tokens it has before its end, as a document

    def __post_init__(self) -> None:
        self.weights = trainable_weights(self.weights, has_source=self.source is not None)


@dataclass
class EncodingStats:
    """What encoding did, beyond what the examples show."""

    rows: int = 0
    skipped: int = 0
    max_length: int | None = None
    max_source_length: int | None = None
    long_rows: dict[str, int] = field(default_factory=dict)  # by the truncation that was applied
    stop_tokens: list[int] = field(default_factory=list)  # the trained end markers
    classes: list[str] = field(default_factory=list)  # those of the label column
    label_names: list[str] = field(default_factory=list)  # the same, where the column holds their numbers
    unused_columns: list[str] = field(default_factory=list)  # those that have no effect on the examples
    inner_eos: int = 0  # the EOS tokens inside documents
    hit_cap: int = 0  # the rows whose answer was cut off as it was generated
    tokenized_without_eos: int = 0  # the rows that came as tokens, and hold no EOS
    dropped_prompts: list[int] = field(default_factory=list)  # the prompt ids of the rows that were too long
    warnings: list[str] = field(default_factory=list)
    rows_digest: str | None = None  # of the rows as they were given; it stays the same across releases
    chat_systems: list[str] = field(default_factory=list)  # the first two system messages of chats; "" for none
    parts: list[str] = field(default_factory=list)  # the names of the pieces; the column counts them from 1
    has_rows_of_text: bool = False  # some rows are not chats
    is_plain_text: bool = False  # encoded for a loss, with no chat, no tokenised row and no negative weight


def digest(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little")
