"""Two ``torchrun`` nodes, in two network namespaces where this user may make them."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

import overbrim
from tests.distributed import program
from tests.support.ranks import unused_port

HANG_SECONDS = 180


def ip(command):
    return subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def hosts():
    """Yield the first node's address, and each node's command prefix and interface."""
    names = [f"ob{os.getpid()}{side}" for side in "ab"]
    commands = [f"netns add {name}" for name in names]
    commands.append(
        f"link add {names[0]} netns {names[0]} type veth peer {names[1]} netns {names[1]}"
    )
    for number, name in enumerate(names, start=1):
        commands.append(f"-n {name} address add 10.77.0.{number}/24 dev {name}")
        commands += [f"-n {name} link set {link} up" for link in (name, "lo")]
    if shutil.which("ip") and all(map(ip, commands)):
        yield "10.77.0.1", [(["ip", "netns", "exec", name], name) for name in names]
    else:
        assert not os.environ.get("OVERBRIM_TEST_NAMESPACES"), "no network namespaces"
        yield "127.0.0.1", [([], "lo")] * 2
    for name in names * bool(shutil.which("ip")):
        ip(f"netns delete {name}")


@pytest.fixture
def start_nodes(hosts):
    address, nodes = hosts
    started = []

    def start(*arguments):
        port = unused_port()
        for number, (prefix, interface) in enumerate(nodes):
            launcher = f"-m torch.distributed.run --nnodes 2 --node-rank {number}"
            launcher += f" --master-addr {address} --master-port {port}"
            environment = {"GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""}
            environment["PYTHONPATH"] = os.path.dirname(overbrim.__path__[0])
            command = [*prefix, sys.executable, *launcher.split(), program.__file__, *arguments]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(psutil.Popen(command, env=os.environ | environment, **pipes))
        return started

    yield start
    for node in started:
        kill(node)


def kill(node):
    if node.poll() is None:
        for process in (node, *node.children(recursive=True)):
            process.kill()


def test_two_nodes_train_like_one_process(start_nodes, tmp_path):
    for node in start_nodes("launched", str(tmp_path / "weights"), "120"):
        log = node.communicate(timeout=HANG_SECONDS)[0]
        assert node.returncode == 0, log
    model = program.network()
    optimizer = program.adamw(model)
    for step in range(3):
        model(torch.cat([program.batch(step, rank) for rank in (0, 1)])).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"weights.{rank}"), model.state_dict())


def test_killing_one_node_stops_the_other(start_nodes):
    first, second = start_nodes("launched", "", "120")
    assert any("training" in line for line in second.stdout)
    kill(second)
    log = first.communicate(timeout=HANG_SECONDS)[0]
    assert first.returncode != 0 and "It waited for rank 1, which died" in log, log
