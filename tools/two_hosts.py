"""Trains on two hosts, kills one, and resumes on the other alone. It needs root, and `ip`.

The hosts are network namespaces of this machine, joined only to each other, and each has a folder
of its own. The resumed run must reach the weights of an unbroken run on one process.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from hf_attn.checks.tiny import random_model, shrink

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples
STEPS, KILLED_AFTER, SECONDS, TOLERANCE = 30, 4, 180, 1e-3
WORDS = 97
# Adam's usual epsilon would blow rounding in a near-zero gradient up to a full step.
COMMON = (
    f"--use_cpu --max_steps {STEPS} --save_steps 2 --tokens_per_step 200 --max_tokens 64 "
    "--learning_rate 1e-3 --adam_epsilon 1e-3 --save_total_limit 99 --output_dir out"
)
# The recipe, the layout, and the host that dies.
RUNS = (
    ("moe", "--save_on_each_node", 0),
    ("moe", "--expert_parallel 2 --save_on_each_node", 0),
    ("full", "--expert_parallel 2", 1),
)


class Host:
    """A network namespace, and the folder in which its commands run."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        folder.mkdir(parents=True)

    def start(self, command: str) -> subprocess.Popen[bytes]:
        """`command` follows `python -m`."""
        inside = ["ip", "netns", "exec", self.name, sys.executable, "-m", *command.split()]
        settings = {"GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(
                inside, cwd=self.folder, env=os.environ | settings, stdout=log, stderr=log
            )

    def run(self, command: str) -> None:
        self.require(self.start(command).wait(SECONDS) == 0, f"{command} failed")

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            sys.exit(f"{(self.folder / 'log').read_text()}\n{problem}")

    def kill(self) -> None:
        """Every process in it, without warning."""
        for pid in _ip(f"netns pids {self.name}").split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextmanager
def two_hosts(folder: Path) -> Iterator[list[Host]]:
    hosts = [Host(f"hf-attn-{os.getpid()}-{n}", folder / f"host-{n}") for n in range(2)]
    with ExitStack() as afterwards:
        for host in hosts:
            _ip(f"netns add {host.name}")
            afterwards.callback(_ip, f"netns delete {host.name}")
            afterwards.callback(host.kill)
        _ip(f"-n {hosts[0].name} link add eth0 type veth peer name eth0 netns {hosts[1].name}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            _ip(f"-n {host.name} address add {address}/24 dev eth0")
            for link in ("eth0", "lo"):
                _ip(f"-n {host.name} link set {link} up")
        yield hosts


def error_after_resuming(folder: Path, flags: str, layout: str, dies: int) -> float:
    """The distance from an unbroken run's weights, as a share of how far those moved."""
    with two_hosts(folder) as hosts:
        launch = f"torch.distributed.run --nnodes 2 --master_addr {ADDRESSES[0]}"
        running = [
            host.start(f"{launch} --node_rank {n} -m hf_attn train {flags} {layout}")
            for n, host in enumerate(hosts)
        ]
        survivor, deadline = hosts[1 - dies], time.monotonic() + SECONDS
        while not (survivor.folder / "out" / f"checkpoint-{KILLED_AFTER}").exists():
            is_running = all(process.poll() is None for process in running)
            survivor.require(is_running and time.monotonic() < deadline, "it saved no checkpoint")
            time.sleep(0.01)
        hosts[dies].kill()
        survivor.require(running[1 - dies].wait(SECONDS) != 0, "it ended before the other died")
        survivor.run(
            "hf_attn train out/settings.yaml --resume_from_checkpoint last --expert_parallel 1"
        )
        survivor.run(f"hf_attn train {flags} --output_dir unbroken")
    resumed, unbroken, early = (
        load_file(next((survivor.folder / name).glob("*model.safetensors")))
        for name in ("out", "unbroken", "unbroken/checkpoint-2")
    )
    error, moved = (
        sum(float((other[key] - x).square().sum()) for key, x in unbroken.items()) ** 0.5
        for other in (resumed, early)
    )
    return float(error / moved)


def _ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


def _write_model_and_data(folder: Path) -> str:
    """A mixture with a router loss. Returns the flags that name both."""
    config = shrink(AutoConfig.for_model("qwen3_moe"), output_router_logits=True)
    random_model(config, "eager").save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="1"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder / "model")
    rows = ({"input_ids": [n * k % WORDS for k in range(5 + n % 30)]} for n in range(WORDS))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"--model {folder / 'model'} --data {folder / 'data.jsonl'}"


def main() -> None:
    with TemporaryDirectory() as folder:
        given = _write_model_and_data(Path(folder))
        for number, (recipe, layout, dies) in enumerate(RUNS):
            flags = f"{recipe} {given} {COMMON}"
            error = error_after_resuming(Path(folder, str(number)), flags, layout, dies)
            print(f"{recipe} {layout}, host {dies} killed: off by {error:.1e}", flush=True)
            if not error < TOLERANCE:
                sys.exit(f"the limit is {TOLERANCE:.0e}")


if __name__ == "__main__":
    main()
