"""Training from streams: the steps of data in memory, in bounded memory, with an exact resume."""

import copy
import itertools
import json
import shutil
from collections import Counter

import pytest
import torch
import trials
from datasets import Dataset, IterableDataset, IterableDatasetDict
from processes import on_ranks
from trials import ROWS, counted_rows, lines_of, weights_of

import steelyard as sy
from steelyard.data.readers import opening
from steelyard.distributed.process_group import ALONE
from steelyard.settings.training import TrainSettings
from steelyard.training.data.stream import StreamedSteps

USUAL = {"stream": True, "batch_size": 4, "lr": 1e-2, "precision": "fp32", "progress": False}
NUMBERED = list(itertools.islice(counted_rows(), 30))


def steps_of(data, tokenizer, **settings):
    return StreamedSteps(data, tokenizer, None, TrainSettings(**USUAL | {"max_steps": 1} | settings), ALONE)


def numbers(steps, tokenizer, first, last):
    """The rows of some steps, by the number that each begins with."""
    drawn = (steps.step(number).examples for number in range(first, last + 1))
    return [[int(tokenizer.decode(each.tokens[1:]).split()[0]) for each in step] for step in drawn]


@pytest.mark.parametrize("settings", [{}, {"negatives": "contrast", "shuffle": False, "batch_size": 13}])
def test_data_that_fits_the_buffer_trains_as_without_stream(settings, model, tokenizer, jsonl):
    settings = USUAL | {"max_steps": 9, "evals": {"val": ROWS[:2]}} | settings
    expected = sy.train(copy.deepcopy(model), tokenizer, ROWS, **settings | {"stream": False}).history
    for line, other in zip(sy.train(model, tokenizer, jsonl(ROWS), **settings).history, expected, strict=True):
        assert line.keys() == other.keys()
        assert [line.get("loss"), line.get("val/loss")] == [other.get("loss"), other.get("val/loss")]


def test_each_epoch_has_every_row_once_shuffled_within_its_buffer(tokenizer):
    steps = numbers(steps_of(NUMBERED, tokenizer, shuffle_buffer=8), tokenizer, 1, 16)
    first = list(itertools.chain(*steps[:8]))
    second = list(itertools.chain(*steps[8:]))
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert [sorted(first[:8]), sorted(first[8:16])] == [list(range(8)), list(range(8, 16))]
    assert first[:8] != list(range(8))


def test_an_endless_generator_is_read_only_as_far_as_needed(model, tokenizer):
    rows = counted_rows()
    assert sy.train(model, tokenizer, rows, max_steps=5, shuffle_buffer=8, **USUAL).metrics["step"] == 5
    assert next(rows)["id"] <= 20 + 2 * 8


def test_a_generator_that_ends_finishes_the_run(model, tokenizer, tmp_path, caplog, capsys):
    settings = USUAL | {"max_steps": 50, "evals": {"val": ROWS}, "eval_every": "end", "out": tmp_path / "a"}
    result = sy.train(model, tokenizer, iter(NUMBERED), shuffle_buffer=10, resume=True, **settings)
    assert (result.metrics["step"], "val/loss" in result.metrics) == (8, True)
    assert "the data has ended" in caplog.text
    sy.train(model, tokenizer, iter(NUMBERED), shuffle_buffer=10, resume=True, **settings)
    assert "is finished" in capsys.readouterr().err


def test_a_mixture_is_drawn_by_its_shares_and_each_set_begins_again(tokenizer):
    data = {"few": NUMBERED[:3], "many": {"data": ({"n": n} for n in itertools.count(100)), "completion": "{n} one"}}
    steps = numbers(steps_of(data, tokenizer, shares={"few": 1, "many": 3}, shuffle_buffer=6), tokenizer, 1, 6)
    assert [sum(number < 100 for number in step) for step in steps] == [1] * 6
    assert Counter(itertools.chain(*steps)) == dict.fromkeys(range(3), 2) | dict.fromkeys(range(100, 118), 1)


STREAMS = {
    "file": lambda jsonl: jsonl(NUMBERED),
    "generator": lambda _: counted_rows(),
    "iterable": lambda _: Dataset.from_list(NUMBERED).to_iterable_dataset(num_shards=3),
    "shuffled": lambda _: Dataset.from_list(NUMBERED).to_iterable_dataset().shuffle(seed=1, buffer_size=7),
    "mixture": lambda jsonl: {"a": jsonl(NUMBERED[:7]), "b": counted_rows(100)},
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_resume_at_any_step_repeats_and_skips_nothing(name, tokenizer, jsonl):
    settings = {"shuffle_buffer": 5, "max_rows": 28 if name == "iterable" else None}
    settings["shares"] = {"a": 1, "b": 2} if name == "mixture" else {}
    whole = steps_of(STREAMS[name](jsonl), tokenizer, **settings)
    states = []
    expected = []
    for number in range(1, 15):
        expected += numbers(whole, tokenizer, number, number)
        states.append(json.loads(json.dumps(whole.state_dict())))
    for done in (1, 2, 4, 5, 7, 8, 11):
        resumed = steps_of(STREAMS[name](jsonl), tokenizer, **settings)
        resumed.load_state_dict(states[done - 1])
        assert numbers(resumed, tokenizer, done + 1, done + 3) == expected[done : done + 3]


def test_the_state_of_datasets_spares_reading_the_start_again(tokenizer):
    trials.SHARDS_READ.clear()

    def stream():
        return IterableDataset.from_generator(trials.sharded_rows, gen_kwargs={"shards": list(range(50))})

    whole = steps_of(stream(), tokenizer, shuffle_buffer=8)
    resumed = steps_of(stream(), tokenizer, shuffle_buffer=8)
    numbers(whole, tokenizer, 1, 20)
    state = whole.state_dict()
    expected = numbers(whole, tokenizer, 21, 22)
    trials.SHARDS_READ.clear()
    resumed.load_state_dict(state)
    assert numbers(resumed, tokenizer, 21, 22) == expected
    assert min(trials.SHARDS_READ) > 15


def test_a_hub_name_is_streamed(tokenizer, monkeypatch):
    def load_dataset(name, subset, streaming):
        return IterableDatasetDict(train=STREAMS["iterable"](None), test=None)

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert numbers(steps_of("someone/rows", tokenizer, shuffle=False), tokenizer, 1, 1) == [[0, 1, 2, 3]]


def test_a_late_bad_row_saves_the_run_which_then_goes_on(model, tokenizer, jsonl, tmp_path):
    settings = USUAL | {"max_steps": 7, "shuffle_buffer": 6, "resume": True}
    sy.train(copy.deepcopy(model), tokenizer, jsonl(NUMBERED), out=tmp_path / "whole", **settings)
    broken = jsonl([*NUMBERED[:14], {"text": None}, *NUMBERED[15:]])
    with pytest.raises(sy.SteelyardError, match="line 15"):
        sy.train(copy.deepcopy(model), tokenizer, broken, out=tmp_path / "a", **settings)
    for name in ("changed", "skipped"):
        shutil.copytree(tmp_path / "a", tmp_path / name)
    skipped = sy.train(
        copy.deepcopy(model), tokenizer, broken, out=tmp_path / "skipped", skip_bad_rows=True, **settings
    )
    assert skipped.metrics["step"] == 7
    with pytest.raises(sy.SteelyardError, match="does not give the rows that it gave after its first 6"):
        sy.train(model, tokenizer, jsonl(NUMBERED[:7] + NUMBERED[8:]), out=tmp_path / "changed", **settings)
    sy.train(model, tokenizer, jsonl(NUMBERED), out=tmp_path / "a", **settings)
    assert lines_of(tmp_path / "a") == lines_of(tmp_path / "whole")
    torch.testing.assert_close(weights_of(tmp_path / "a/model"), weights_of(tmp_path / "whole/model"), rtol=0, atol=0)


@pytest.mark.slow
def test_ranks_share_one_stream_and_resume_it_in_another_number(tmp_path):
    trials.streamed(tmp_path / "one", "auto")
    main, other = on_ranks(2, trials.streamed, tmp_path / "two", "ddp")
    assert other <= 2 * 5 < main  # only rank 0 reads on
    shutil.copytree(tmp_path / "two", tmp_path / "three", ignore=shutil.ignore_patterns("step-000006", "model"))
    on_ranks(3, trials.streamed, tmp_path / "three", "fsdp")
    for name in ("two", "three"):
        assert lines_of(tmp_path / name) == [pytest.approx(line, rel=1e-4) for line in lines_of(tmp_path / "one")]


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (ROWS, {"max_steps": None}, "stream needs max_steps"),
        (ROWS, {"holdout": 0.1}, "holdout needs all rows"),
        (ROWS, {"objective": "dpo"}, "reference model"),
        ({"a": {"data": ROWS, "reward_column": "r"}}, {}, "reward_column"),
        (ROWS, {"objective": "choices", "label_column": "a"}, "Without labels"),
        ({"a": ROWS, "b": ROWS}, {}, "Set shares for each of a, b"),
        (iter(()), {}, "no rows"),
    ],
)
def test_what_needs_all_rows_is_refused_by_name(data, settings, message, model, tokenizer):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.train(model, tokenizer, data, **USUAL | {"max_steps": 1} | settings)


def test_rows_that_were_skipped_for_validation_stay_out_in_every_epoch(tokenizer):
    shuffled = Dataset.from_list(NUMBERED).to_iterable_dataset(3).shuffle(seed=1, buffer_size=4)
    trained = itertools.chain(*numbers(steps_of(shuffled.skip(6), tokenizer), tokenizer, 1, 18))
    assert set(trained) == set(range(30)) - {row["id"] for row in shuffled.take(6)}


@pytest.mark.parametrize("unusable", [{"text": "one", "weight": 0}, {"text": None}, {"text": "one two " * 30}])
def test_a_buffer_with_no_usable_row_is_passed_over_and_counted(unusable, tokenizer, caplog):
    settings = {"shuffle_buffer": 4, "shuffle": False, "skip_bad_rows": True, "long_rows": "drop", "max_length": 9}
    steps = steps_of(NUMBERED[:4] + [unusable] * 8 + NUMBERED[4:], tokenizer, **settings)
    assert numbers(steps, tokenizer, 1, 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "has left out 8 rows" in caplog.text


def test_a_generator_is_read_once_and_its_function_in_each_epoch(tokenizer):
    once = steps_of(counted_rows(), tokenizer, max_rows=4, shuffle=False)
    again = steps_of(counted_rows, tokenizer, max_rows=4, shuffle=False)
    assert numbers(again, tokenizer, 1, 2) == numbers(once, tokenizer, 1, 1) * 2
    assert (once.is_exhausted, again.is_exhausted) == (True, False)


def test_a_stream_that_fails_saves_the_run(model, tokenizer, tmp_path):
    def rows():
        yield from NUMBERED
        raise ConnectionError("gone")

    with pytest.raises(sy.SteelyardError, match=r"failed after 30 rows or more \(ConnectionError: gone\)"):
        sy.train(model, tokenizer, rows, max_steps=20, shuffle_buffer=5, out=tmp_path / "a", **USUAL)
    assert [path.name for path in tmp_path.glob("a/checkpoints/*")] == ["step-000006"]


def test_a_warning_says_once_that_masking_stays_within_a_buffer(model, tokenizer, caplog):
    sy.train(model, tokenizer, ROWS * 2, max_steps=6, shuffle_buffer=4, **USUAL)
    assert caplog.text.count("compared only with positive rows in the same set and the same buffer of 4 rows") == 1


def test_without_stream_endless_data_gets_a_message(model, tokenizer, monkeypatch):
    monkeypatch.setattr(opening, "_UNSIZED_ROWS", 20)
    for data in (counted_rows(), IterableDataset.from_generator(counted_rows)):
        with pytest.raises(sy.SteelyardError, match=r"has not ended after 20 rows.*set stream and max_steps"):
            sy.train(model, tokenizer, data, max_steps=1)
    assert len(sy.encode(iter(NUMBERED), tokenizer, max_rows=100)) == 30
    monkeypatch.setattr(opening, "_UNSIZED_ROWS", 10**6)
    monkeypatch.setattr(opening, "_UNSIZED_BYTES", 10**7)
    with pytest.raises(sy.SteelyardError, match=r"has not ended after \d{1,3}(,\d{3})? rows"):
        sy.encode(({"text": str(n) * 10**5} for n in itertools.count()), tokenizer)


def test_inspect_and_plan_read_only_the_start(command, model_folder, jsonl):
    given = ["--model", model_folder, "--data", jsonl([*NUMBERED, {}]), "--stream", "--shuffle-buffer", 5]
    assert "5 examples" in command("inspect", *given)[1]
    assert json.loads(command("plan", *given, "--max-steps", 70, "--json")[1])["steps"] == 70
