"""A Ray head and workers as an operator starts them, each in a process of its own, on loopback."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from actors.engines.process import free_port
from actors.runtime.cluster import LOOPBACK_ONLY, private_home
from tests import runs

RAY = str(Path(sys.executable).parent / "ray")
# `ray start` adds no node to a cluster that is held to loopback, so this does what it would.
WORKER = """
import signal, sys
from ray._private import node, parameter
options = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200_000_000, "dashboard_agent_listen_port": 0}
print("Joined as", node.Node(parameter.RayParams(gcs_address=sys.argv[1], **options)).node_id, flush=True)
signal.pause()
"""


@contextmanager
def head_and_workers(home, count):
    """The head has no CPU, and so gets no actor."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment = {**LOOPBACK_ONLY, **private_home(home), **token, "PYTHONUNBUFFERED": "1"}

    def start(name, *command):
        return stack.enter_context(runs.background(command, home / f"{name}.log", **environment))

    def word_after(text, process):
        runs.wait_until(lambda: text in process.log.read_text(), process=process)
        return process.log.read_text().partition(text)[2].split()[:1]

    def drain(node):
        reason = ("--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test")
        command = [RAY, "drain-node", f"--address={address}", f"--node-id={node}", *reason]
        subprocess.run(command, check=True, env=runs.user_environment(**environment))

    with tempfile.TemporaryDirectory(dir="/tmp") as sockets, ExitStack() as stack:
        options = (f"--port={port}", f"--temp-dir={sockets}", "--include-dashboard=false")
        sizes = ("--num-cpus=0", "--num-gpus=0", "--object-store-memory=100000000", "--dashboard-agent-listen-port=0")
        head = start("head", RAY, "start", "--head", "--block", *options, *sizes)
        word_after("Ray runtime started", head)
        workers = []
        nodes = []
        for number in range(count):
            workers.append(start(f"worker-{number}", sys.executable, "-c", WORKER, address))
            nodes += word_after("Joined as", workers[-1])
        environment["RAY_ADDRESS"] = address
        yield SimpleNamespace(head=head, workers=workers, nodes=nodes, drain=drain, environment=environment)
