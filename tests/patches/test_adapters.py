"""PEFT methods that do not treat each token by itself."""

import peft
import pytest
import torch

from hf_attn import PackedTrainer, PackingCollator, UnsupportedError, patch
from hf_attn.layers import saved_tensors
from hf_attn.patches.lean_layers import offload_above
from tests.helpers import (
    assert_same,
    assert_same_gradients,
    labelled,
    model_pair,
    pad,
    patched_pair,
    random_samples,
)
from tests.patches.test_prefixes import logprobs_alone
from tests.short_runs import arguments

SAMPLES = random_samples([9, 14, 6])
TARGETS = ["up_proj", "v_proj", "lm_head"]


def lily():
    return peft.LilyConfig(target_modules=TARGETS, r=4, num_B=4, scaling=8.0, init_weights=False)


def velora(start="batch_average"):
    compression = peft.VeloraConfig(num_groups=4, init_type=start)
    return peft.LoraConfig(
        target_modules=TARGETS, init_lora_weights=False, velora_config=compression
    )


def adapted(models, config, wrap=peft.get_peft_model):
    for model in models:
        torch.manual_seed(1)
        yield wrap(model, config()).train()


def injected(model, config):
    return peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize("config", [lily, velora])
@pytest.mark.parametrize("wrap", [peft.get_peft_model, injected])
def test_an_adapter_that_mixes_tokens_takes_one_sample_and_no_padding(config, wrap, monkeypatch):
    model, eager = adapted(patched_pair("llama"), config, wrap)
    one_padded = {name: x[:1] for name, x in labelled(SAMPLES).items()}
    rows = {"input_ids": torch.stack(random_samples([5, 5]))}
    collated = (PackingCollator(share_prefixes=shared)(SAMPLES) for shared in (False, True))
    for batch in (one_padded, rows, *collated):
        with pytest.raises(UnsupportedError, match="one sample at a time"):
            model(**batch)
    monkeypatch.setattr(saved_tensors, "TILE_TOKENS", 4)  # Tiles would be mixed one by one.
    offload_above(model, 4)
    batch = labelled(SAMPLES[1:2])
    batch["labels"][0, :5] = -100
    (model(**batch).loss + eager(**batch).loss).backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("config", [lily, velora])
def test_the_trainer_runs_such_an_adapter_on_each_sample_alone(config, tmp_path):
    model, eager = adapted([model_pair("llama")[1] for _ in range(2)], config)
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
    args = arguments(tmp_path, **settings, tokens_per_step=1000, weight_decay=0.0)
    PackedTrainer(model, args, train_dataset=[ids.tolist() for ids in SAMPLES]).train()
    (logprobs_alone(eager, SAMPLES).sum() / sum(len(ids) - 1 for ids in SAMPLES)).backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        if theirs.requires_grad:
            assert_same(ours, theirs + theirs.grad)


def test_the_trainer_refuses_an_adapter_that_keeps_its_first_batch(tmp_path):
    (model,) = adapted(model_pair("llama")[1:], lambda: velora("batch_average_once"))
    rows = [ids.tolist() for ids in SAMPLES]
    with pytest.raises(UnsupportedError, match="batch_average_once"):
        PackedTrainer(model, arguments(tmp_path), train_dataset=rows).train()


@pytest.mark.parametrize(("start", "training"), [("random", True), ("batch_average", False)])
def test_velora_takes_a_pack_where_it_does_not_look_at_the_batch(start, training):
    model, eager = adapted(patched_pair("llama"), lambda: velora(start))
    loss = model.train(training)(**PackingCollator()(SAMPLES)).loss
    expected = -logprobs_alone(eager.train(training), SAMPLES).sum() / (sum(map(len, SAMPLES)) - 3)
    (loss + expected).backward()
    assert_same_gradients(model, eager)


@pytest.mark.filterwarnings("ignore:.*Poly chooses")
def test_poly_keeps_its_rows():
    def poly():
        sizes = {"n_tasks": 3, "n_skills": 2, "n_splits": 1, "init_weights": False}
        return peft.PolyConfig(task_type="CAUSAL_LM", target_modules=TARGETS, **sizes)

    model, eager = (x.eval() for x in adapted(model_pair("llama"), poly))
    batch, tasks = pad(SAMPLES), torch.tensor([2, 0, 1])
    real = batch["attention_mask"].bool()
    assert_same(*(x(**batch, task_ids=tasks).logits[real] for x in (patch(model), eager)))
    with pytest.raises(UnsupportedError, match="once a row"):
        model(**PackingCollator()(SAMPLES), task_ids=tasks[:1])
