import pytest
import torch

from hf_attn import PackedTrainer
from hf_attn.patches.memory_estimate import checkpointed_layers
from hf_attn.training.memory import is_out_of_memory
from hf_attn.training.objectives.preference import DPO
from tests.short_runs import arguments, assert_same_weights, dataset, load, pairs, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*ran out of memory")


def with_room_for(model, tokens, when="forward"):
    """It runs out of memory in a larger forward, or in its backward, once gradients have begun."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def check(_, ids, embedded):
        if ids[0].numel() > tokens(model):
            embedded.register_hook(fail) if when == "backward" and model.training else fail()

    model.get_input_embeddings().register_forward_hook(check)
    return model


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("share", [False, True])
def test_a_step_that_runs_out_of_memory_is_done_again(share, when, train, model_folder):
    settings = {"max_tokens": 999, "share_prefixes": share, "tokens_per_step": 90}
    model = with_room_for(load(model_folder), lambda _: 30, when)
    with pytest.warns(UserWarning, match=r"ran out of memory.*max_tokens=\d\d\b"):
        trainer = train(model=model, **settings)
    unbroken = train(**settings)
    assert_same_weights(weights(model), weights(unbroken.model))
    assert trainer.state.num_input_tokens_seen == unbroken.state.num_input_tokens_seen
    assert trainer.evaluate(dataset())["eval_loss"] == pytest.approx(
        unbroken.evaluate(dataset())["eval_loss"], rel=1e-4
    )


def test_dpos_reference_is_computed_in_smaller_forwards_too(model_folder, tmp_path):
    models = with_room_for(load(model_folder), lambda _: 60), load(model_folder)
    for model in models:
        settings = arguments(tmp_path, max_tokens=999, max_steps=2)
        PackedTrainer(model, settings, None, pairs(), objective=DPO()).train()
    assert_same_weights(*map(weights, models))


def test_a_sample_too_long_by_itself_gets_checkpointing_for_the_run(train, model_folder):
    model = with_room_for(load(model_folder), lambda own: 99 if checkpointed_layers(own) else 15)
    with pytest.warns(UserWarning, match=r"row \d+ \(2\d tokens\).*with gradient checkpointing"):
        train(model=model, max_tokens=None)
    assert_same_weights(weights(model), weights(train().model))
    assert not checkpointed_layers(model)


def test_a_sample_that_fits_in_no_other_way_runs_in_chunks(train, model_folder):
    model = with_room_for(load(model_folder), lambda _: 15)
    with pytest.warns(UserWarning, match="with samples in chunks of max_tokens="):
        train(model=model, max_tokens=None)
    assert_same_weights(weights(model), weights(train().model))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_each_librarys_way_to_run_out_of_memory_is_known(message):
    wrapped = RuntimeError("backend='inductor' raised")
    wrapped.__cause__ = RuntimeError(message)
    assert is_out_of_memory(wrapped.__cause__) and is_out_of_memory(wrapped)


def test_a_sample_that_memory_cannot_hold_is_named(model_folder, tmp_path):
    model = with_room_for(load(model_folder), lambda _: 15)
    args = arguments(tmp_path, label_smoothing_factor=0.1)  # which needs the sample in one piece
    with pytest.raises(torch.OutOfMemoryError, match=r"row 1 \(16 tokens\) does not fit"):
        PackedTrainer(model, args, None, [[5] * 15, [6] * 16]).train()


def test_another_error_is_not_taken_for_a_lack_of_memory(train, model_folder):
    model = load(model_folder)
    model.lm_head.register_forward_pre_hook(lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        train(model=model)
