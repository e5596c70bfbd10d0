"""Runs the steps that need all the answers to a prompt, once the examples are stored."""

from collections.abc import Sequence

from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.linking import with_inferred_prompts_linked
from steelyard.data.groups.same_prompt import with_same_prompts
from steelyard.data.groups.shared import with_shared_mask
from steelyard.data.store.table import Examples, columns_of, skipping


def with_answers_compared(sets: Sequence[Examples], *, cuts_alike: bool = True) -> list[Examples]:
    """Finds each bad answer's prompt, cuts a prompt alike for all its answers, and marks what bad and good text share.

    It may be called again on the result, together with other sets. Those may have different length limits, so such a
    call should set `cuts_alike` only for the objectives that compare whole answers.
    """
    if not any(columns_of(skipping(examples, ()))["negative"].any() for examples in sets):
        return list(sets)
    joined = JoinedSets({str(number): skipping(examples, ()) for number, examples in enumerate(sets)})
    joined = with_inferred_prompts_linked(joined)
    if cuts_alike:
        joined = with_same_prompts(joined)
    joined = with_shared_mask(joined)
    return [skipping(examples) for examples in joined.sets.values()]
