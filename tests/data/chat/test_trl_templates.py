"""Every chat template that the installed trl ships, by the benchmark's own checks."""

from collections import Counter

import pytest

from benchmarks.chat_templates import CHATS, trl_templates, verdicts

pytest.importorskip("trl", minversion="1.20")  # the versions that go with older libraries lack these templates


# trl's `_training` templates are its patched copies of the models' own. The floors are the counts for trl 1.20:
# without them, refusing every template would pass.
@pytest.mark.slow
@pytest.mark.parametrize(("patched", "floors"), [(False, [108, 106, 108, 80, 80]), (True, [94, 92, 94, 70, 70])])
def test_each_turn_is_trained_scored_and_generated_after_one_context_or_refused(patched, floors):
    templates = {name: text for name, text in trl_templates().items() if name.endswith("_training") == patched}
    results = {(name, kind): each for name, text in templates.items() for kind, each in verdicts(text).items()}
    assert {key: each for key, each in results.items() if not each.startswith(("right", "refused"))} == {}
    right = Counter(kind for (_, kind), each in results.items() if each == "right")
    assert [kind for kind, floor in zip(CHATS, floors, strict=True) if right[kind] < floor] == []


@pytest.mark.parametrize("name", sorted(name for name in trl_templates() if not name.endswith("_training"))[::6])
@pytest.mark.partly_slow(quick=6)
def test_a_sample_of_them(name):
    results = verdicts(trl_templates()[name])
    assert {kind: each for kind, each in results.items() if not each.startswith(("right", "refused"))} == {}
