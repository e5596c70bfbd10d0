"""Summarises a training set: its size, lengths, weights, shared prefixes and overlap with evaluation sets."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.sampler import Sampler
from steelyard.batching.targets import shift
from steelyard.colours import printable
from steelyard.data.store.table import Examples, arrays_of, columns_of, lengths_of, stats_of
from steelyard.data.tokens.limits import Limits
from steelyard.data.tokens.truncation import OUTCOMES
from steelyard.errors import counted

_SAMPLED_STEPS = 20


@dataclass(frozen=True)
class Summary:
    rows: int
    skipped: int
    unweighted: int
    # The rest describes the examples that are trained on.
    examples: int
    tokens: int
    lengths: list[int]  # minimum, median, 95th percentile and maximum
    weighted_share: float
    negative_share: float
    limits: Limits
    long_rows: dict[str, int]
    with_eos: int
    prefix_saving: float  # the share of tokens that the prefix tree saves
    duplicates: int
    overlaps: dict[str, int]  # by evaluation set
    unused_columns: list[str]
    inner_eos: int
    has_chats: bool
    hit_cap: int
    sampling: str = ""  # how the run samples answers, if it does; all but `rows` then describes placeholder answers


def summarise(
    encoded: Examples, trained: Examples, eval_sets: Mapping[str, Examples], sampler: Sampler, starts: NDArray[np.bool_]
) -> Summary:
    """Summarises `trained`, a part of `encoded`. `starts` marks the first example of each unit that is sampled."""
    columns = columns_of(trained)
    stats = stats_of(encoded)
    overlaps = {name: _overlap(trained, evaluated) for name, evaluated in eval_sets.items()}
    tokens = int(lengths_of(trained).sum())
    return Summary(
        rows=stats.rows,
        skipped=stats.skipped,
        unweighted=int((columns_of(encoded)["top_weight"] == 0).sum()),
        examples=len(trained),
        tokens=tokens,
        lengths=np.percentile(lengths_of(trained), [0, 50, 95, 100]).round().astype(int).tolist(),
        weighted_share=int(columns["positive"].sum() + columns["negative"].sum()) / tokens,
        negative_share=int(columns["negative"].sum()) / tokens,
        limits=Limits(stats.max_length, stats.max_source_length),
        long_rows=stats.long_rows,
        with_eos=int(columns["stops"].sum()),
        prefix_saving=_prefix_saving(trained, sampler, starts),
        duplicates=len(trained) - len(np.unique(columns["digest"])),
        overlaps={name: count for name, count in overlaps.items() if count},
        unused_columns=stats.unused_columns,
        inner_eos=stats.inner_eos,
        has_chats=bool(stats.chat_systems),
        hit_cap=stats.hit_cap,
    )


def summary_facts(summary: Summary) -> dict[str, str]:
    """Formats each fact under its heading."""
    shortest, median, p95, longest = summary.lengths
    left_out = []
    if summary.skipped:
        left_out.append(f"{summary.skipped:,} bad")
    if summary.unweighted:
        left_out.append(f"{summary.unweighted:,} with no weight")
    left_out_note = f" (left out: {', '.join(left_out)})" if left_out else ""
    limit_note = f" (limit {summary.limits})" if any(summary.limits) else ""
    cuts = ", ".join(f"{count:,} {OUTCOMES[outcome]}" for outcome, count in summary.long_rows.items())
    overlaps = ", ".join(f"{count:,} in {name}" for name, count in summary.overlaps.items())
    inner_eos = f"; {summary.inner_eos:,} more inside texts" if summary.inner_eos else ""
    facts = {
        "rows": f"{summary.rows:,}{left_out_note}",
        "trained on": f"{counted(summary.examples, 'example')}, {counted(summary.tokens, 'token')}",
        "lengths": f"{shortest:,} to {longest:,}; median {median:,}; 95% within {p95:,}",
        "weighted": f"{summary.weighted_share:.1%} of tokens; {summary.negative_share:.1%} negative",
        "too long": (cuts or "none") + limit_note,
        "EOS": f"trained in {summary.with_eos:,} of {counted(summary.examples, 'example')}{inner_eos}",
        "shared prefixes": f"save {summary.prefix_saving:.1%} of a step's tokens",
        "duplicates": f"{summary.duplicates:,}",
        "also evaluated": overlaps or "none",
        "unused columns": printable(", ".join(summary.unused_columns)) or "none",
    }
    if summary.hit_cap:
        facts["EOS"] += f"; not in {counted(summary.hit_cap, 'row')} with hit_cap"
    if summary.sampling:
        facts = {"rows": f"{summary.rows:,}", "trained on": summary.sampling}
    if summary.has_chats:
        facts["chats"] = "rendered by the chat template"
    return facts


def summary_text(summaries: Mapping[str, Summary]) -> str:
    """Formats each set's size, followed by those of its other facts that are unusual."""
    lines = []
    for name, summary in summaries.items():
        facts = summary_facts(summary)
        label = f"Data {name}" if len(summaries) > 1 else "Data"
        if summary.sampling:
            lines.append(f"{label}: {summary.sampling}.")
            continue
        negative = f", {summary.negative_share:.1%} of them with a negative weight" if summary.negative_share else ""
        lines.append(f"{label}: {facts['trained on']}{negative}.")
        unusual = {
            "too long": summary.long_rows,
            "EOS": summary.inner_eos or summary.hit_cap,
            "duplicates": summary.duplicates,
            "also evaluated": summary.overlaps,
        }
        lines += [f"  {heading}: {facts[heading]}" for heading, present in unusual.items() if present]
        if summary.unused_columns:
            lines.append(f"  columns with no effect on training: {facts['unused columns']}")
    return "\n".join(lines)


def _prefix_saving(examples: Examples, sampler: Sampler, starts: NDArray[np.bool_]) -> float:
    """Estimates the share of tokens that the prefix tree saves, on the first steps of this set alone."""
    offsets = np.flatnonzero(np.append(starts, True)).tolist()
    sampler = Sampler((len(offsets) - 1,), sampler.batch_size, sampler.seed, sampler.shuffle)
    unshared_tokens = 0
    tree_tokens = 0
    for step in range(1, min(sampler.steps_per_epoch, _SAMPLED_STEPS) + 1):
        indices: list[int] = []
        for _, drawn in sampler.members(step):
            indices += range(offsets[drawn], offsets[drawn + 1])
        shifted = [shift(arrays_of(examples, index)._replace(columns={}), index) for index in indices]
        for example in shifted:
            unshared_tokens += len(example.inputs)
            if example.source:
                unshared_tokens += len(example.source.tokens)
        for batch in micro_batches(shifted, Packing()):
            tree_tokens += int(batch.mask.sum())
            if batch.sources:
                tree_tokens += int(batch.sources.mask.sum())
    return 1 - tree_tokens / unshared_tokens


def _overlap(trained: Examples, evaluated: Examples) -> int:
    """Counts the training rows that have the same tokens as an evaluated row, or the same query as a question."""
    train = columns_of(trained)
    other = columns_of(evaluated)
    same = np.isin(train["digest"], other["digest"])
    if not other["stops"].any():
        same |= (train["prompt_id"] != 0) & np.isin(train["prompt_id"], other["prompt_id"])
    return len(np.unique(train["row"][same]))
