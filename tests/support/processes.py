"""Real processes that start at once: they are forked from a server that has the libraries loaded."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
from pathlib import Path

import torch

from steelyard.cli import main
from steelyard.report import plots

_context = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
_context.set_forkserver_preload(
    [
        "steelyard.api.training",
        "steelyard.cli.evaluate",
        "steelyard.runs.checkpoint_files",
        "peft",
        "steelyard.hf",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.t5.modeling_t5",
    ]
)


class Child:
    """Runs `function(*args)` in a new process. The function must be importable."""

    def __init__(self, function, *args, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name)
        self.process = _context.Process(target=_run, args=(function, args, environment or {}, self._path), daemon=True)
        self.process.start()

    def wait(self, seconds=240):
        """Returns the exit status. A process that hangs is killed, and the test fails."""
        self.process.join(seconds)
        hung = self.process.is_alive()
        self.process.kill()
        assert not hung, f"It hangs:\n{self.output}"
        return self.process.exitcode

    @property
    def output(self):
        return (self._path / "output").read_text(encoding="utf-8", errors="replace")

    @property
    def result(self):
        assert self.wait() == 0, self.output
        return pickle.loads((self._path / "result").read_bytes())


def start_ranks(count, function, *args):
    """Starts a process for each rank, with the environment that torchrun would set. They use the CPU and loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GLOO_SOCKET_IFNAME": "lo"}
    return [Child(function, *args, environment=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in range(count)]


def on_ranks(count, function, *args):
    """Runs `function(*args)` on `count` ranks, and returns each rank's result."""
    children = start_ranks(count, function, *args)
    assert [child.wait() for child in children] == [0] * count, "\n".join(child.output for child in children)
    return [child.result for child in children]


def steelyard(*arguments):
    """Runs the command and exits with its status. Pass this function to `Child`."""
    sys.exit(main([str(argument) for argument in arguments]))


def _run(function, args, environment, folder):
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    gc.freeze()
    plots._picture = lambda *_: "data:,"  # as in conftest.py
    with (folder / "output").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    (folder / "result").write_bytes(pickle.dumps(function(*args)))
