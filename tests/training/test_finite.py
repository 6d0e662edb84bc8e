import pytest
import torch
from transformers import TrainerCallback

from hf_attn import PackedTrainer
from hf_attn.training.finite import NonFiniteError
from tests.short_runs import arguments, assert_same_weights, load, weights

POISON = 99
ROWS = [[5, 6, 7], [8, 9], [5, 9], [7, 7, 8], [6, 6], [5, POISON, 6], [9, 9], [8, 8], [7, 5]]
# Two rows a step, in order and each in a forward of its own: the poison comes in step 3.
STEPS = {
    "tokens_per_step": None,
    "per_device_train_batch_size": 2,
    "train_sampling_strategy": "sequential",
    "max_tokens": 3,
    "num_train_epochs": 1,
    "save_strategy": "steps",
}


def poisoned(model, part):
    def spoil(_, ids, embedded):
        if POISON in ids[0] and part == "loss":
            return embedded * torch.nan
        if POISON in ids[0]:
            embedded.register_hook(lambda gradient: gradient * torch.inf)
        return embedded

    model.get_input_embeddings().register_forward_hook(spoil)
    return model


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
@pytest.mark.parametrize("every", [1, 500])
@pytest.mark.parametrize(("part", "rows"), [("loss", "row 5"), ("gradient", "row 5; row 4")])
def test_a_bad_step_is_named_and_the_run_resumes_before_it(
    part, rows, every, optim, train, model_folder, tmp_path
):
    model = poisoned(load(model_folder), part)
    settings = STEPS | {"optim": optim, "save_steps": every, "logging_steps": every}
    args = arguments(tmp_path / "run", **settings, save_total_limit=1)
    with pytest.raises(NonFiniteError, match=rf"the {part} of step 3 .* from: {rows}\."):
        PackedTrainer(model, args, None, ROWS).train()
    assert_same_weights(weights(model), weights(load(tmp_path / "run" / "checkpoint-2")))
    resumed = PackedTrainer(load(model_folder), args, None, ROWS)
    resumed.train(True)
    assert_same_weights(weights(resumed.model), weights(train(ROWS, **STEPS).model))


@pytest.mark.parametrize("saving", ["steps", "no"])
def test_weights_that_an_update_spoils_are_not_saved(saving, model_folder, tmp_path):
    class Overflow(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 3:
                model.lm_head.weight.data[0] = torch.inf

    settings = STEPS | {"save_strategy": saving, "save_steps": 1, "save_total_limit": 1}
    args = arguments(tmp_path, **settings)
    with pytest.raises(NonFiniteError, match="the update of step 4"):
        PackedTrainer(load(model_folder), args, None, ROWS[:8], callbacks=[Overflow()]).train()
    assert [x.name for x in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"] * (saving != "no")
