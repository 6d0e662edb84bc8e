"""Earlier releases ran accelerate's FSDP on GPUs, which saves a checkpoint in files of its own.

It does not start on a CPU, so a stored checkpoint is rewritten here by accelerate's own functions.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from accelerate import PartialState
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from peft import PeftModel
from safetensors.torch import load_file
from torch.distributed.fsdp import StateDictType
from transformers import AutoModelForCausalLM

from hf_attn.cli.main import main
from tests.release.test_stored_runs import HERE, copy_of
from tests.short_runs import assert_same_weights


def rewrite(checkpoint, kind):
    adapter = checkpoint / "adapter_config.json"
    base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else None
    model = AutoModelForCausalLM.from_pretrained(base or checkpoint)
    model = PeftModel.from_pretrained(model, checkpoint, is_trainable=True) if base else model
    state = json.loads((checkpoint / "hf_attn_state.json").read_text())
    saved = torch.load(checkpoint / "optimizer.pt")
    weights = [model.get_parameter(name) for name in state["optimized"]]
    optimizer = torch.optim.AdamW(
        [{"params": [weights[n] for n in group["params"]]} for group in saved["param_groups"]]
    )
    optimizer.load_state_dict(saved)

    plugin = SimpleNamespace(
        fsdp_version=2, state_dict_type=kind, state_dict_config=SimpleNamespace()
    )
    given = plugin, PartialState()
    save_fsdp_model(*given, model, checkpoint, adapter_only=True)
    save_fsdp_optimizer(*given, optimizer, model, checkpoint)
    (checkpoint / "optimizer.pt").unlink()
    if kind is StateDictType.SHARDED_STATE_DICT:  # Trainer then saves no model beside it.
        for file in (*checkpoint.glob("*.safetensors"), *checkpoint.glob("*config.json")):
            file.unlink()
    state["files"] = ["optimizer*", "scheduler.pt"]
    (checkpoint / "hf_attn_state.json").write_text(json.dumps(state))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", [StateDictType.FULL_STATE_DICT, StateDictType.SHARDED_STATE_DICT])
@pytest.mark.parametrize("name", ["dad9a72/lora", "dad9a72/full"])
def test_its_checkpoint_resumes_to_the_weights_of_an_unbroken_run(name, kind, tmp_path):
    run = copy_of(name, tmp_path)
    rewrite(run / "checkpoint-2", kind)
    with (run / "settings.yaml").open("a") as settings:
        settings.write("fsdp: full_shard\nfsdp_config: {version: 2}\n")

    assert main(["train", str(run / "settings.yaml"), "--resume_from_checkpoint", "last"]) == 0

    assert not (run / "checkpoint-2/optimizer.pt").exists()  # as a run that began anew would save
    expected = load_file(HERE / f"{name}_final.safetensors")
    assert_same_weights(load_file(next(run.glob("*model.safetensors"))), expected)
