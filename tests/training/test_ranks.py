"""Real processes on gloo. Each launch runs several cases, since starting takes longest."""

from functools import cache

import pytest
import torch

from tests.helpers import assert_same
from tests.short_runs import assert_same_weights, on_ranks
from tests.training.ranks import run

KILLED = "2-fsdp+save+kill"
LAUNCHES = {
    2: [
        "ddp",
        "fsdp+share",
        "lora+checkpointing",
        "fsdp+lora",
        "moe",
        "samples+save",
        "stream",
        "ddp+memory",
        "ddp+weighted+nan",
        "fsdp+weighted+nan",
        "fsdp+dpo+full",
        "dpo+share",
        "fsdp+save+kill",
    ],
    3: [
        "ddp+share",
        "fsdp",
        "single",
        "fsdp+single+accuracy",
        "single+weighted",
        "dpo+full+share",
        "dpo+share",
        "fsdp+dpo",
        "loop",
        f"ddp<{KILLED}",
        f"fsdp<{KILLED}",
        "fsdp+samples<2-samples+save/checkpoint-3",
        "fail",
    ],
    4: ["tp+share+save", f"tp<{KILLED}"],
}
CASES = [
    (ranks, case)
    for ranks, cases in LAUNCHES.items()
    for case in cases
    if case not in ("fsdp+save+kill", "fail")
]


@pytest.fixture(scope="module")
def launched(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ended = {
        n: on_ranks(n, "tests.training.ranks", model_folder, folder, *x)
        for n, x in LAUNCHES.items()
    }
    return folder, ended


@pytest.fixture(scope="module")
def alone(model_folder, launched):
    """One process, unbroken and with no sharing."""
    once = cache(lambda words: run(model_folder, launched[0], words))
    layout = {"ddp", "fsdp", "tp", "share", "save", "checkpointing"}
    return lambda case: once("+".join(sorted(set(case.partition("<")[0].split("+")) - layout)))


@pytest.mark.parametrize(("ranks", "case"), CASES)
def test_the_result_is_that_of_one_process(ranks, case, launched, alone):
    folder, ended = launched
    file = folder / f"{ranks}-{case.replace('/', '-')}.pt"
    assert file.exists(), ended[ranks].stderr
    ours, expected = torch.load(file), alone(case)
    assert ours.keys() == expected.keys()
    assert_same_weights(ours["weights"], expected["weights"])
    for name in ours.keys() - {"weights"}:
        assert_same(torch.as_tensor(ours[name]), torch.as_tensor(expected[name]))


@pytest.mark.parametrize("checkpoint", [KILLED, "4-tp+share+save/checkpoint-2"])
def test_one_process_resumes_a_sharded_run(checkpoint, model_folder, launched, alone):
    assert not (launched[0] / KILLED / "checkpoint-4").exists()
    resumed = run(model_folder, launched[0], f"ddp<{checkpoint}")
    assert_same_weights(resumed["weights"], alone("ddp")["weights"])


def test_an_error_on_one_rank_ends_them_all_with_its_message(launched):
    ended = launched[1][3]
    assert ended.returncode and "the disk of rank 1 is full" in ended.stderr
