"""What the tests of silent ranks, busy ranks and Muon run in each rank's process."""

import ctypes
import os
import shutil
import signal
import time

import torch
import torch.distributed as dist
from processes import steelyard
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer
from trials import ROWS

import steelyard as sy
from steelyard.api import training
from steelyard.cli import evaluate
from steelyard.data.tokens.tokenize import ExampleTokenizer
from steelyard.distributed import fsdp, liveness
from steelyard.distributed.process_group import launched_ranks
from steelyard.logging import recording_warnings
from steelyard.model.loading import saving
from steelyard.runs import checkpoint_files
from steelyard.settings.training import LoopSettings
from steelyard.training.optim import MuonWithAdamW, build_optimizer
from steelyard.training.output.loggers import RunLogger

PHASES = {
    "loading": (training, "load_weights"),
    "tokenising": (ExampleTokenizer, "__call__"),
    "logging": (RunLogger, "begin"),
    "checkpoint": (checkpoint_files, "checksum"),
    "writing": (checkpoint_files.HuggingFaceStorageWriter, "write_data"),
    "saving": (saving, "save"),
}


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hold_the_gil(seconds=3):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def once_on(rank, action):
    """Returns a function that does `action` at its first call on that rank."""
    pending = [action] if os.environ["RANK"] == str(rank) else []

    def call(*_):
        while pending:
            pending.pop()()
        return 0.0

    return call


def before(owner, name, first):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        first()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def troubled(phase, rank, action, timeout, folder, out):
    """Trains while `action` happens to one rank. Returns the steps or the error, and the seconds that it took."""
    launched_ranks()  # the ranks start at different times, which the short timeout is not about
    trouble = once_on(rank, action)
    settings = {"max_steps": 1, "rank_timeout": timeout, "precision": "fp32", "progress": False}
    if phase == "evaluation":
        settings["evals"] = {"own": trouble}
    elif phase == "callback":
        settings["callbacks"] = [trouble]
    else:
        before(*PHASES[phase], trouble)
        settings |= {"out": out, "save_every": 1}
    start = time.monotonic()
    try:
        outcome = sy.train(folder, None, ROWS[:4], **settings).metrics["step"]
    except sy.SteelyardError as error:
        outcome = str(error)
    return outcome, time.monotonic() - start


def busy_and_then_alone():
    """Rank 0 keeps rank 1 waiting for longer than the timeout, and then outlives it by as much."""
    launched_ranks()
    ranks = launched_ranks(0.6)
    if ranks.is_main:
        hold_the_gil(0.9)
    everyone = ranks.all_gather(ranks.rank)
    if ranks.is_main:
        time.sleep(0.7)
    return everyone


def behind_a_firewall():
    liveness._accepts = lambda *_: os.environ["RANK"] == "0"
    with recording_warnings(warnings := []):
        ranks = launched_ranks()
    return ranks.on_main(lambda: "done"), warnings


def in_the_users_group():
    dist.init_process_group("gloo")
    trouble = once_on(1, freeze)
    sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), ROWS, evals={"own": trouble}, rank_timeout="1s")


def frozen_command(*arguments):
    launched_ranks()
    before(evaluate, "load_weights", once_on(1, freeze))
    steelyard(*arguments, "--rank-timeout", "1s")


def with_muon(parallel, out):
    """Returns the weights of a run, of a whole model that gets the same gradients, and of the run when resumed."""
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    settings = {"optimizer": "muon", "lr": 1e-2, "weight_decay": 0.5, "schedule": "constant", "warmup": 0}
    loop = {"max_steps": 2, "batch_size": 4, "save_every": 1, "save_model": False, "resume": True, "out": out}
    model, whole, again = (tiny_model("mixtral", torch.float32, num_hidden_layers=1) for _ in range(3))
    replay = build_optimizer(whole, LoopSettings(**settings), fused=True)
    step = MuonWithAdamW.step

    def step_both(optimizer):
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            theirs.grad = fsdp.full_tensor(ours.grad).clone()
        for group in replay.param_groups:
            group["lr"] = settings["lr"]
        step(replay)
        step(optimizer)

    MuonWithAdamW.step = step_both
    sy.train(model, tiny_tokenizer(), ROWS, parallel=parallel, precision="fp32", **settings, **loop)
    MuonWithAdamW.step = step
    if os.environ["RANK"] == "0":  # the others wait for it as they come to train again
        shutil.rmtree(out / "checkpoints" / "step-000002")
    sy.train(again, tiny_tokenizer(), ROWS, parallel=parallel, precision="fp32", **settings, **loop)
    return [[fsdp.full_tensor(p.detach()) for p in each.parameters()] for each in (model, whole, again)]
