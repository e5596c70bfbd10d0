"""Two real processes over gloo give what one gives."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import trials
from checkpoints import CHECKPOINTS, tiny_checkpoint
from processes import Child, on_ranks, start_ranks, steelyard
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer
from trials import ROWS, lines_of, weights_of

from steelyard.distributed.process_group import split_by_cost

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's loopback and signals")


def assert_close_runs(one, other):
    for ours, theirs in zip(lines_of(one), lines_of(other), strict=True):
        assert ours == pytest.approx({name: theirs[name] for name in ours}, rel=1e-4, abs=1e-7)
    # Adam turns rounding in a gradient that is nearly 0 into a step of its own.
    torch.testing.assert_close(weights_of(one / "model"), weights_of(other / "model"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"keep_best": True}),
        ("llama", {"lora": 2, "activation_checkpointing": True}),
        ("cohere", {"negatives": "contrast"}),  # its head is tied
        ("t5", {}),
        ("Qwen3.5", {}),
        pytest.param("Qwen3.5 MoE", {"lora": 2, "activation_checkpointing": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.partly_slow(quick=2)
def test_two_ranks_give_the_results_of_one(family, settings, parallel, tmp_path):
    alone = Child(trials.trained, family, {**settings, "out": tmp_path / "one"})
    on_ranks(2, trials.trained, family, {**settings, "parallel": parallel, "out": tmp_path / "two"})
    assert alone.wait() == 0
    assert_close_runs(tmp_path / "two", tmp_path / "one")
    assert len((tmp_path / "two/evals/seven/step-000000.jsonl").read_text().splitlines()) == 7


@pytest.mark.parametrize(
    ("first", "then"), [((2, "fsdp"), (1, "auto")), ((1, "auto"), (2, "fsdp")), ((2, "ddp"), (3, "ddp"))]
)
@pytest.mark.partly_slow(quick=1)
def test_a_run_resumes_on_another_number_of_ranks(first, then, tmp_path):
    on_ranks(first[0], trials.trained, "llama", {"parallel": first[1], "save_every": 2, "out": tmp_path / "a"})
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("step-000004", "model"))
    on_ranks(then[0], trials.trained, "llama", {"parallel": then[1], "resume": True, "out": tmp_path / "b"})
    assert_close_runs(tmp_path / "b", tmp_path / "a")


def test_under_fsdp_a_fast_path_that_raises_leads_to_the_next():
    expected = pytest.approx(trials.sharded_without_the_tree(), rel=1e-4)
    assert on_ranks(2, trials.sharded_without_the_tree) == [expected, expected]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_when_one_rank_dies_the_other_exits(parallel):
    survivor, victim = start_ranks(2, trials.one_rank_fails, "dies", parallel)
    assert victim.wait() == -signal.SIGKILL
    assert survivor.wait(60) == 1
    assert "Another rank has stopped" in survivor.output


@pytest.mark.slow
def test_when_one_rank_falls_silent_the_other_exits_after_the_timeout():
    survivor, victim = start_ranks(2, trials.one_rank_fails, "freezes", "ddp")
    try:
        assert survivor.wait(60) == 1
    finally:
        victim.process.kill()
    assert "raise rank_timeout" in survivor.output


def test_ddp_reduces_during_the_last_backward_pass_alone():
    for events, unused in on_ranks(2, trials.overlapping):
        last_forward = len(events) - 1 - events[::-1].index("forward")
        assert events.count("forward") > 1
        assert last_forward < events.index("reduce") < len(events) - 1 - events[::-1].index("backward")
        assert unused == [[1, 1], [1, 1]]  # not even weight decay reaches it, as on one rank


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("llama", {"parallel": "fsdp", "lora": 2, "add_tokens": "<new>"}, 2),
        ("llama", {"parallel": "hsdp"}, 4),
        ("mixtral", {"parallel": "fsdp"}, 2),
        pytest.param("t5", {"parallel": "fsdp", "lora": 2}, 2, marks=pytest.mark.slow),
        pytest.param("Qwen3.5 MoE", {"parallel": "fsdp", "lora": 2}, 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.partly_slow(quick=1)
def test_each_rank_loads_only_its_shard(family, settings, ranks, tmp_path):
    model = tiny_checkpoint(family) if family in CHECKPOINTS else tiny_model(family, torch.float32, dropout_rate=0.0)
    model.bfloat16().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = settings | {"save_every": 2}
    alone = Child(trials.train_from_folder, tmp_path / "base", settings | {"out": tmp_path / "one"})
    environment = {"LOCAL_WORLD_SIZE": "2", "ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    sizes = on_ranks(
        ranks, trials.train_from_folder, tmp_path / "base", settings | {"out": tmp_path / "two"}, environment
    )
    assert alone.wait() == 0
    assert_close_runs(tmp_path / "two", tmp_path / "one")
    assert sizes[1]["loaded"] < 0.2
    saved = sum(tensor.numel() for tensor in weights_of(tmp_path / "two" / "model").values())
    saves = 2 if "lora" in settings else 1  # an adapter is also saved with the first checkpoint
    assert sum(size for size in sizes[1]["gathered"] if size > 1) <= saves * saved
    writers = {path.name.split("-")[1] for path in tmp_path.glob("two/checkpoints/step-000004/shard-*")}
    assert len(writers) == ranks
    if family == "llama":  # its fingerprint is the whole model's
        shutil.rmtree(tmp_path / "two/checkpoints/step-000004")
        assert (
            Child(
                trials.train_from_folder, tmp_path / "base", settings | {"out": tmp_path / "two", "resume": True}
            ).wait()
            == 0
        )
        assert_close_runs(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_fsdp_gathers_weights_in_half_precision(model_folder, tmp_path):
    settings = {"parallel": "fsdp", "precision": "bf16"}
    alone = Child(trials.train_from_folder, model_folder, settings | {"out": tmp_path / "one"})
    on_ranks(2, trials.train_from_folder, model_folder, settings | {"out": tmp_path / "two"})
    assert alone.wait() == 0
    for ours, theirs in zip(lines_of(tmp_path / "two"), lines_of(tmp_path / "one"), strict=True):
        for name in ours.keys() & {"loss", "grad_norm", "val/loss"}:
            assert ours[name] == pytest.approx(theirs[name], rel=0.03)
    runtime = json.loads((tmp_path / "two/overview.json").read_text())["runtime"]
    assert {"prefix_tree", "chunked_head"} <= set(runtime["fast_paths"])
    assert {tensor.dtype for tensor in weights_of(tmp_path / "two/model").values()} == {torch.float32}


@pytest.mark.slow
def test_without_a_shared_folder_rank_0_writes_the_whole_checkpoint(tmp_path):
    settings = {"parallel": "fsdp", "save_every": 2, "out": tmp_path / "a"}
    on_ranks(2, trials.in_a_folder_of_its_own, settings)
    assert {path.name[:11] for path in tmp_path.glob("a/checkpoints/*/shard-*")} == {"shard-00001"}
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("step-000004", "model"))
    assert Child(trials.trained, "llama", {"resume": True, "out": tmp_path / "b"}).wait() == 0
    assert_close_runs(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_data_is_tokenised_once(in_a_file, jsonl, tmp_path):
    (calls, loss), other = on_ranks(2, trials.tokenising_calls, jsonl(ROWS) if in_a_file else ROWS, tmp_path / "cache")
    assert calls == len(ROWS)
    assert other == (0, loss)


@pytest.mark.slow
def test_one_rank_out_of_memory_recovers_under_ddp_and_ends_all_under_fsdp():
    expected = Child(trials.one_rank_fails, "not at all", "auto")
    assert on_ranks(2, trials.one_rank_fails, "memory", "ddp")[0] == pytest.approx(expected.result, rel=1e-4)
    main, other = start_ranks(2, trials.one_rank_fails, "backward", "ddp")
    assert main.result == other.result == pytest.approx(expected.result, rel=1e-4)
    assert "ran out of memory" in other.output
    children = start_ranks(2, trials.one_rank_fails, "memory", "fsdp")
    assert [child.wait(60) for child in children] == [1, 1]
    assert "Lower micro_batch_tokens" in children[1].output


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_and_stops_both(tmp_path):
    children = start_ranks(2, trials.signalled, signal.SIGTERM, False, tmp_path / "a")
    assert [child.wait() for child in children] == [143, 143]
    for name in "ab":
        on_ranks(2, trials.signalled, 0, False, tmp_path / name)
    assert lines_of(tmp_path / "a") == lines_of(tmp_path / "b")


def test_predict_gives_each_row_once_from_one_writer(command, model_folder, jsonl):
    arguments = ["predict", "--model", model_folder, "--data", jsonl(ROWS[2:7]), "--max-new-tokens", 4, "--no-progress"]
    children = start_ranks(2, steelyard, *arguments)
    assert [child.wait() for child in children] == [0, 0]
    rows = [[line for line in child.output.split("\n") if line.startswith("{")] for child in children]
    assert rows == [command(*arguments)[1].split("\n")[:-1], []]


def test_what_is_not_supported_is_refused_at_the_start(command, model_folder, jsonl, tmp_path, monkeypatch):
    arguments = ["train", "--model", model_folder, "--data", jsonl(ROWS), "--out", tmp_path / "run", "--lora", 2]
    children = start_ranks(2, steelyard, *arguments, "--parallel", "fsdp", "--quantize", "4bit")
    assert [(child.wait(), "Use ddp" in child.output) for child in children] == [(2, True)] * 2
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert "DeepSpeed is not supported" in command(*arguments)[2]
    assert not (tmp_path / "run").exists()


def test_ddp_takes_layers_that_are_frozen_later_or_shared():
    alone = Child(trials.unusual_runs)
    assert on_ranks(2, trials.unusual_runs)[0] == pytest.approx(alone.result, rel=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_data_that_was_split_by_rank_is_noticed(stream):
    assert "The ranks were given different rows" in on_ranks(2, trials.split_by_rank, stream)[0]


def test_work_is_balanced_by_tokens():
    assert split_by_cost([100, 10, 30, 30, 30], 2) == [[0], [1, 2, 3, 4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1",
        "accelerate.commands.launch --use_fsdp --fsdp_version 2 --num_processes 2 --main_process_ip 127.0.0.1",
    ],
)
def test_the_real_launchers(launcher, command, model_folder, jsonl, tmp_path):
    arguments = ["train", "--model", model_folder, "--data", jsonl(ROWS), "--batch-size=4", "--precision=fp32", "--out"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    launch = [sys.executable, "-m", *launcher.split(), "-m", "steelyard", *arguments, tmp_path / "two"]
    assert (
        subprocess.run(launch, env=environment, check=True, capture_output=True, text=True).stdout.count("Trained") == 1
    )
    command(*arguments, tmp_path / "one")
    assert_close_runs(tmp_path / "two", tmp_path / "one")
