"""`torchrun --nnodes 2` across two network namespaces. It needs root and iproute2."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from trials import ROWS, wait_for

from tests.distributed.test_distributed import assert_close_runs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or os.geteuid() or not shutil.which("ip"), reason="it needs namespaces"),
]
ADDRESSES = ("10.213.0.1", "10.213.0.2")
TIMEOUT = 20


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"steelyard-{os.getpid()}-{number}" for number in (0, 1)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield names
    finally:
        for name in names:
            for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True).stdout.split():
                os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.fixture
def arguments(model_folder, jsonl):
    data = jsonl(ROWS)
    given = ["train", "--model", model_folder, "--data", data, "--eval", f"val={data}"]
    return [*given, "--batch-size=4", "--precision=fp32", "--lr=1e-4", "--eval-every=end", "--no-progress"]


def launch(hosts, per_host, arguments, tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    launchers = []
    for number, host in enumerate(hosts):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {number} --nproc-per-node {per_host}"
        torchrun += f" --master-addr {ADDRESSES[0]} --master-port 29500 -m steelyard"
        with (tmp_path / f"host-{number}.log").open("w") as log:
            command = ["ip", "netns", "exec", host, sys.executable, *torchrun.split(), *map(str, arguments)]
            launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    return launchers


@pytest.mark.parametrize(("parallel", "per_host"), [("ddp", 1), ("fsdp", 1), ("hsdp", 2)])
def test_two_hosts_give_the_losses_of_one_process(parallel, per_host, hosts, arguments, command, tmp_path):
    launchers = launch(hosts, per_host, [*arguments, "--parallel", parallel, "--out", tmp_path / "two"], tmp_path)
    assert [launcher.wait(300) for launcher in launchers] == [0, 0], (tmp_path / "host-0.log").read_text()
    command(*arguments, "--out", tmp_path / "one")
    assert_close_runs(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(("parallel", "how"), [("ddp", "killed"), ("fsdp", "killed"), ("fsdp", "unplugged")])
def test_when_a_host_is_lost_the_other_exits_and_one_process_resumes(
    parallel, how, hosts, arguments, command, tmp_path, capsys
):
    arguments = [*arguments, "--max-steps=60", "--save-every=20", "--resume"]
    out = tmp_path / "two"
    flags = ["--parallel", parallel, f"--rank-timeout={TIMEOUT}s", "--out", out]
    survivor, victim = launch(hosts, 1, arguments + flags, tmp_path)
    wait_for(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") > 25)
    if how == "unplugged":  # no packet tells the other host
        ip(f"-n {hosts[1]} link set wire down")
    for process in (*psutil.Process(victim.pid).children(recursive=True), victim):
        process.kill()
    start = time.monotonic()
    assert survivor.wait(TIMEOUT + 60) == 1
    with capsys.disabled():
        print(f"{parallel}, {how}: the other host exited after {time.monotonic() - start:.1f} s")
    assert "error: Another rank has" in (tmp_path / "host-0.log").read_text()
    assert "Resuming after step" in command(*arguments, "--out", out)[2]
    command(*arguments, "--out", tmp_path / "one")
    assert_close_runs(out, tmp_path / "one")
