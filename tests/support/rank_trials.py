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
from steelyard.data.tokens.tokenize import ExampleTokenizer
from steelyard.distributed import fsdp, liveness
from steelyard.distributed.process_group import launched_ranks
from steelyard.logging import recording_warnings
from steelyard.model.loading import saving
from steelyard.runs import checkpoint_files, saved_models
from steelyard.settings.training import LoopSettings
from steelyard.training.optim import MuonWithAdamW, build_optimizer
from steelyard.training.output.loggers import RunLogger

PHASES = {
    "loading": (saved_models, "load_weights"),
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
    """Returns a function that does `action` at its first call on that rank. It can also serve as an evaluator."""
    is_pending = os.environ["RANK"] == str(rank)

    def call(*_):
        nonlocal is_pending
        if is_pending:
            is_pending = False
            action()
        return 0.0

    return call


def before(owner, name, first):
    """Patches `owner.name` so that each call runs `first()` before it."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        first()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def troubled(phase, rank, action, timeout, folder, out):
    """Trains while `action` happens to one rank. Returns the steps or the error, and the seconds that it took."""
    launched_ranks()  # The ranks start at different times, so they meet before the short timeout applies.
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
    """Rank 0 keeps rank 1 waiting for longer than the timeout. It then outlives rank 1 by more than the timeout."""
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
    warnings = []
    with recording_warnings(warnings):
        ranks = launched_ranks()
    return ranks.on_main(lambda: "done"), warnings


def in_the_users_group():
    dist.init_process_group("gloo")
    trouble = once_on(1, freeze)
    sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), ROWS, evals={"own": trouble}, rank_timeout="1s")


def frozen_command(*arguments):
    launched_ranks()
    before(*PHASES["loading"], once_on(1, freeze))
    steelyard(*arguments, "--rank-timeout", "1s")


def with_muon(parallel, out):
    """Returns the weights of a run, of an unsharded model that gets the same gradients, and of the resumed run."""
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    settings = {"optimizer": "muon", "lr": 1e-2, "weight_decay": 0.5, "schedule": "constant", "warmup": 0}
    loop = {"max_steps": 2, "batch_size": 4, "save_every": 1, "save_model": False, "resume": True, "out": out}
    model = tiny_model("mixtral", torch.float32, num_hidden_layers=1)
    unsharded = tiny_model("mixtral", torch.float32, num_hidden_layers=1)
    resumed = tiny_model("mixtral", torch.float32, num_hidden_layers=1)
    replay = build_optimizer(unsharded, LoopSettings(**settings), fused=True)
    step = MuonWithAdamW.step

    def step_both(optimizer):
        for ours, theirs in zip(model.parameters(), unsharded.parameters(), strict=True):
            theirs.grad = fsdp.full_tensor(ours.grad).clone()
        for group in replay.param_groups:
            group["lr"] = settings["lr"]
        step(replay)
        step(optimizer)

    def full_weights(module):
        return [fsdp.full_tensor(parameter.detach()) for parameter in module.parameters()]

    MuonWithAdamW.step = step_both
    sy.train(model, tiny_tokenizer(), ROWS, parallel=parallel, precision="fp32", **settings, **loop)
    MuonWithAdamW.step = step
    if os.environ["RANK"] == "0":  # The other ranks wait for rank 0 when they start to train again.
        shutil.rmtree(out / "checkpoints" / "step-000002")
    sy.train(resumed, tiny_tokenizer(), ROWS, parallel=parallel, precision="fp32", **settings, **loop)
    return [full_weights(model), full_weights(unsharded), full_weights(resumed)]
