"""One step of two ranks, on data in which only some forwards have an image."""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import hf_attn
from tests.helpers import assert_same
from tests.launcher import launch
from tests.models.support import load, loss_alone, processed
from tests.short_runs import arguments, weights

# With 30 tokens a forward: one has an image and a video, one an image, and the others text alone.
CONTENTS = [[2, (4, 4), (2, 2, 4), 9], [1, (4, 6), 14], [21], [20], [19], [18], [17]]
ONE_STEP = {"tokens_per_step": 999, "max_tokens": 30}


def with_the_trainer(model, rows, folder):
    settings = {"optim": "sgd", "learning_rate": 1.0, "weight_decay": 0.0, "max_grad_norm": 0.0}
    args = arguments(folder, max_steps=1, **settings, **ONE_STEP)
    trainer = hf_attn.PackedTrainer(model, args, None, rows)
    before = trainer.evaluate(rows)["eval_loss"]
    trainer.train()
    return before


def with_each_block_sharded(model, rows, folder):
    """As accelerate shards a model, which it does only on GPUs."""
    for module in hf_attn.patch(model).modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    fully_shard(model.get_input_embeddings())
    fully_shard(model)
    model.gradient_checkpointing_enable()
    (step,) = hf_attn.PackedLoader(rows, model, Accelerator(cpu=True), **ONE_STEP)
    total, has_image = torch.zeros(()), []
    for batch, weight in step.accumulate(model):
        (loss := model(**batch).loss * weight).backward()
        total += loss.detach() / dist.get_world_size()
        has_image.append("pixel_values" in batch)
    torch.optim.SGD(model.parameters(), 1.0).step()
    ranks_with_image = torch.tensor(has_image).long()
    dist.all_reduce(ranks_with_image), dist.all_reduce(total)
    assert len(rows) == 1 or ranks_with_image[-1] == 0  # The synchronising forward has no image.
    assert ranks_with_image.any()
    return total.item()


def check(family, train, contents, **layout):
    torch.manual_seed(0)
    eager = load(family, attn_implementation="eager")
    samples = [processed(family, content) for content in contents]
    rows = [{**x, "position_ids": hf_attn.multimodal_position_ids(eager, x)} for x in samples]
    (expected := loss_alone(eager, samples)).backward()
    model = load(family, **layout)
    assert_same(torch.tensor(train(model, rows, sys.argv[1])), expected, 1e-5)
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    after = weights(model)
    for name, weight in eager.named_parameters():
        error = (weight - after[name] - weight.grad).abs().max()
        assert error < 1e-3 * weight.grad.abs().max() + 1e-6, name


def check_all():
    check("qwen3_vl", with_the_trainer, CONTENTS)
    check("qwen3_5", with_the_trainer, CONTENTS, distributed_config=DistributedConfig(fsdp_size=2))
    check("qwen3_vl", with_each_block_sharded, CONTENTS)
    check("qwen2_5_vl", with_each_block_sharded, CONTENTS[:1])  # The other rank is idle.


if __name__ == "__main__":
    for family in ("qwen2_5_vl", "qwen3_vl", "qwen3_5"):
        load(family)  # Once the ranks have met, only the first would save its checkpoint.
    sys.exit(not launch(2, check_all))
