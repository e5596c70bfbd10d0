"""A silent rank ends the others' wait after `rank_timeout`, and a busy one does not."""

import sys

import pytest
import rank_trials
from processes import on_ranks, start_ranks
from rank_trials import die, freeze, hold_the_gil, troubled
from trials import ROWS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's loopback and signals")
# Rank 0 hosts the store, and is the only one to tokenise, log and save the model.
PHASES = [
    *((phase, 1) for phase in ("loading", "evaluation", "callback", "checkpoint")),
    *((phase, 0) for phase in ("tokenising", "logging", "saving")),
]


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture
def start():
    """Starts ranks, and kills the frozen ones afterwards."""
    children = []

    def start_and_keep(*args):
        children.extend(start_ranks(*args))
        return list(children)

    yield start_and_keep
    for child in children:
        child.process.kill()


@pytest.mark.parametrize(
    ("phase", "rank", "count"),
    [("evaluation", 0, 2), *slow(("evaluation", 2, 3), *((*case, 2) for case in PHASES))],
)
def test_the_others_exit_when_a_rank_is_frozen(phase, rank, count, start, model_folder, tmp_path):
    timeout = 1 if phase == "evaluation" else 2  # the others have a step before them, which must not run out of time
    survivors = start(count, troubled, phase, rank, freeze, f"{timeout}s", model_folder, tmp_path / "run")
    del survivors[rank]
    assert [survivor.wait(60) for survivor in survivors] == [0] * (count - 1)
    error, seconds = min((survivor.result for survivor in survivors), key=lambda result: result[1])
    assert f"has been silent for {timeout} seconds" in error
    assert f"rank {rank}" in error
    assert seconds >= timeout


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "rank"), [*PHASES, ("writing", 1)])
def test_a_busy_rank_is_waited_for_though_it_holds_the_gil(phase, rank, model_folder, tmp_path):
    results = on_ranks(2, troubled, phase, rank, hold_the_gil, "2s", model_folder, tmp_path / "run")
    assert [steps for steps, _ in results] == [1, 1]
    assert min(seconds for _, seconds in results) > 2


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_is_noticed_long_before_the_timeout(rank, start, model_folder):
    survivor = start(2, troubled, "evaluation", rank, die, "1h", model_folder, None)[1 - rank]
    assert survivor.wait(60) == 0
    assert survivor.result[0] == f"Another rank has stopped. See its output. (It is rank {rank}.)"


def test_a_rank_may_be_busy_and_may_leave_once_its_work_is_done():
    assert on_ranks(2, rank_trials.busy_and_then_alone) == [[0, 1], [0, 1]]


def test_ranks_that_cannot_be_watched_say_so_and_go_on():
    for result, (warning,) in on_ranks(2, rank_trials.behind_a_firewall):
        assert result == "done"
        assert "awaited for six hours" in warning


@pytest.mark.slow
def test_the_timeout_holds_in_a_group_that_the_user_made(start):
    survivor, _ = start(2, rank_trials.in_the_users_group)
    assert survivor.wait(60) == 1
    assert "has been silent" in survivor.output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eval", "predict"])
def test_the_other_commands_exit_too(name, start, model_folder, jsonl):
    arguments = [name, "--model", model_folder, "--data", jsonl(ROWS[2:5]), "--max-new-tokens", 2]
    survivor, _ = start(2, rank_trials.frozen_command, *arguments)
    assert survivor.wait(60) == 2
    assert "error: Another rank has been silent" in survivor.output
