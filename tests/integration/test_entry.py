"""Exact or refused, on models that are loaded, wrapped and compiled as users do it."""

import copy
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, DataCollatorWithFlattening
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.loss import loss_utils

from hf_attn import (
    PackingCollator,
    UnsupportedError,
    patch,
    sequence_logprobs,
    token_logprobs,
    unpatch,
)
from hf_attn.checks.tiny import random_model
from tests.helpers import (
    assert_equals_alone,
    assert_same,
    assert_same_gradients,
    labelled,
    logits_alone,
    pack,
    pad,
    random_samples,
    tiny_config,
)
from tests.integration.test_flag import BATCHES, SAMPLES, real_logits
from tests.patches.test_prefixes import logprobs_alone

PACK = BATCHES["collator"]


@pytest.fixture
def loaded(tmp_path):
    """`loaded(family, attention)` is a tiny model that was saved, loaded and set to train."""

    def load(family, attention, auto=AutoModelForCausalLM, **settings):
        config = tiny_config(family, **settings)
        if hasattr(config, "is_decoder"):
            config.is_decoder = True
        random_model(config, "eager").save_pretrained(tmp_path / family)
        torch.manual_seed(0)
        return auto.from_pretrained(tmp_path / family, attn_implementation=attention).train()

    torch.compiler.reset()
    return load


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_recurrent_layers_stay_apart_whatever_happens_to_their_forward(family, loaded):
    model, eager = patch(loaded(family, "sdpa")).eval().train(), loaded(family, "eager")
    layer = model.model.layers[0].linear_attn
    layer.forward = types.MethodType(type(layer).forward, layer)  # as hub kernels leave it
    assert_equals_alone(model, real_logits(model, PACK), eager, SAMPLES)


@pytest.mark.parametrize("family", ["falcon", "nemotron", "stablelm", "opt"])
@pytest.mark.parametrize("form", ["collator", "segment numbers", "right padding"])
@pytest.mark.filterwarnings("error::UserWarning:hf_attn")
def test_boundaries_reach_layers_that_pass_no_keywords_on(family, form, loaded):
    if family == "falcon" and not transformers.FalconModel._can_set_attn_implementation():
        pytest.skip("in this transformers, Falcon has attention classes of its own")
    batch = BATCHES[form]
    if form == "segment numbers":
        positions = torch.nn.functional.pad(PACK["position_ids"], (0, 1))
        batch = {**batch, "position_ids": positions}
    model, eager = loaded(family, "hf_attn"), loaded(family, "eager")
    assert_equals_alone(model, real_logits(model, batch), eager, SAMPLES)


def test_an_unknown_layer_that_drops_the_boundaries_is_refused(loaded):
    model = loaded("llama", "hf_attn")
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {k: v for k, v in kwargs.items() if "hf_attn" not in k}),
            with_kwargs=True,
        )
    with pytest.raises(UnsupportedError, match="does not pass its keywords on"):
        model(**BATCHES["segment numbers"])


@pytest.mark.parametrize("way", ["built", "switched", "copied", "pickled", "under peft"])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.filterwarnings("error::UserWarning:hf_attn")
def test_every_way_to_the_flag_brings_the_entry(way, family, loaded):
    model, eager = (
        loaded(family, "sdpa" if way == "switched" else "hf_attn"),
        loaded(family, "eager"),
    )
    if way == "switched":
        model.set_attn_implementation("hf_attn")
    change = {
        "copied": copy.deepcopy,
        "pickled": lambda model: pickle.loads(pickle.dumps(model)),
        "under peft": lambda model: get_peft_model(model, LoraConfig(target_modules=["up_proj"])),
    }
    logits = real_logits(change.get(way, lambda model: model)(model), BATCHES["segment numbers"])
    assert_same(logits, logits_alone(eager, SAMPLES))


def test_a_pickled_model_is_still_patched_and_can_be_unpatched(loaded):
    model, eager = (
        pickle.loads(pickle.dumps(patch(loaded("llama", "eager")))),
        loaded("llama", "eager"),
    )
    output, expected = model(**labelled(SAMPLES)), eager(**labelled(SAMPLES))
    assert not isinstance(output.logits, torch.Tensor)
    (output.loss + expected.loss).backward()
    assert_same_gradients(model, eager)
    assert torch.equal(unpatch(model)(**labelled(SAMPLES)).logits, expected.logits)


@pytest.mark.parametrize("wrap", ["compiled", "peft", "peft, compiled"])
@pytest.mark.parametrize("form", ["collator", "positions"])
def test_a_classification_head_refuses_a_pack_however_it_is_wrapped(wrap, form, loaded):
    model = loaded("llama", "hf_attn", transformers.AutoModelForSequenceClassification)
    if "peft" in wrap:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["up_proj"]))
    if "compiled" in wrap:
        model = torch.compile(model, backend="eager")
    with pytest.raises(UnsupportedError, match="one result a row"):
        model(**BATCHES[form])


def test_a_loss_for_question_answering_refuses_a_pack(loaded):
    model, answer = (
        loaded("bert", "hf_attn", transformers.BertForQuestionAnswering),
        torch.tensor([2]),
    )
    with pytest.raises(UnsupportedError, match="one answer a row"):
        model(**PACK, start_positions=answer, end_positions=answer)


@pytest.mark.parametrize("return_dict", [True, False])
def test_a_pack_has_hidden_states_and_no_pooled_row(return_dict, loaded):
    model, eager = loaded("bert", "hf_attn", AutoModel), loaded("bert", "eager", AutoModel)
    hidden, pooled, *_ = (output := model(**PACK, return_dict=return_dict))[:2]
    assert_same(hidden[0], torch.cat([eager(ids[None])[0][0] for ids in SAMPLES]))
    with pytest.raises(UnsupportedError, match="one result a row"):
        pooled[0]
    assert isinstance(output, tuple) != return_dict
    assert model(**pad(SAMPLES)).pooler_output.shape[0] == len(SAMPLES)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "bart", "mbart"])
def test_one_collated_sample_keeps_a_models_own_positions(family, loaded):
    model, eager, sample = loaded(family, "hf_attn"), loaded(family, "eager"), SAMPLES[2]
    batch = PackingCollator()([sample])
    assert_same(sequence_logprobs(model, batch), logprobs_alone(eager, [sample]))
    if "bart" in family:
        with pytest.raises(UnsupportedError, match="its own label"):
            model(**batch)
    else:
        assert_same(model(**batch).loss, eager(sample[None], labels=sample[None]).loss)


@pytest.mark.filterwarnings("ignore:.*keeps its own loss")
@pytest.mark.parametrize("place", ["instance", "class"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_someone_elses_loss_holds(place, when, loaded, monkeypatch):
    model, stock = loaded("llama", "eager"), transformers.LlamaForCausalLM.forward

    def penalised(self, *args, **kwargs):
        output = stock(self, *args, **kwargs)
        output.loss = output.loss + output.logits[:, :1].square().mean()
        return output

    expected = penalised(model, **labelled(SAMPLES)).loss
    if when == "after":
        patch(model)
    if place == "class":
        monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", penalised)
    else:
        model.forward = types.MethodType(penalised, model)
    if when == "before":
        patch(model)
    assert_same(model(**labelled(SAMPLES)).loss, expected)


def test_a_replaced_part_of_the_stock_loss_holds(loaded, monkeypatch):
    model, stock = patch(loaded("llama", "sdpa")), loss_utils.fixed_cross_entropy
    expected = 2 * loaded("llama", "eager")(**labelled(SAMPLES)).loss
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda *x, **y: 2 * stock(*x, **y))
    assert_same(model(**labelled(SAMPLES)).loss, expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_a_batch_without_a_target_has_a_loss_of_0(training, fused, loaded):
    model = patch(loaded("llama", "sdpa"), fused_loss=fused).train(training)
    loss = model(SAMPLES[0][None], labels=torch.full((1, 7), -100)).loss
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("family", ["llama", "gemma3", "bert"])
@pytest.mark.filterwarnings("ignore:.*only attention is changed")
@pytest.mark.parametrize("way", ["flag, packed", "flag, padded", "patch, padded"])
def test_neftune_gives_each_sample_the_noise_that_it_gets_alone(family, way, loaded):
    model, seen = loaded(family, "hf_attn"), []
    embedding, samples = model.get_input_embeddings(), random_samples([4, 100, 25])
    embedding.weight.data.zero_()
    embedding.neftune_noise_alpha = 5.0
    embedding.register_forward_hook(neftune_post_forward_hook)
    embedding.register_forward_hook(lambda _, ids, output: seen.append(output[ids[0] > 0]))
    batch = pad(samples) if "padded" in way else pack(samples, "position_ids", "seq_info")
    (patch(model) if "patch" in way else model)(**batch)
    for ids, noise in zip(samples, seen[0].split([4, 100, 25]), strict=True):
        assert noise.abs().max().item() == pytest.approx(5 / (len(ids) * 64) ** 0.5, rel=0.03)


@pytest.mark.parametrize(
    "change", [{"layer_replication": [(0, 2), (1, 2)]}, {"modules_to_save": ["self_attn"]}]
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_layers_that_peft_copies_follow_the_patch(change, when, loaded):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(
            model, LoraConfig(target_modules=["up_proj"], init_lora_weights=False, **change)
        )

    model, eager = loaded("llama", "eager"), adapted(loaded("llama", "eager"))
    model = patch(adapted(model)) if when == "after" else adapted(patch(model))
    assert isinstance(model, PeftModel)
    assert_equals_alone(model, real_logits(model, PACK), eager, SAMPLES)
    assert torch.equal(real_logits(unpatch(model), pad(SAMPLES)), real_logits(eager, pad(SAMPLES)))


@pytest.mark.parametrize("form", ["collator", "shared", "flattening", "left padding", "numbered"])
def test_log_probabilities_read_every_form_of_boundaries(form, loaded):
    model, eager = patch(loaded("llama", "sdpa")), loaded("llama", "eager")
    collated = PackingCollator()(SAMPLES)
    batch = {
        "collator": collated,
        "shared": PackingCollator(share_prefixes=True)(SAMPLES),
        "flattening": DataCollatorWithFlattening()([{"input_ids": x} for x in SAMPLES]),
        "left padding": labelled(SAMPLES, "left"),
        "numbered": {
            **BATCHES["segment numbers"],
            "labels": torch.nn.functional.pad(collated["labels"], (0, 1), value=-100),
        },
    }[form]
    assert_same(sequence_logprobs(model, batch), logprobs_alone(eager, SAMPLES))
    found, is_target = token_logprobs(model, batch), batch["labels"] != -100
    alone = [logits_alone(eager, [x]).log_softmax(-1)[:-1].gather(1, x[1:, None]) for x in SAMPLES]
    assert_same(found[is_target], torch.cat(alone)[:, 0])
    assert not found[~is_target].any()


@pytest.mark.parametrize("form", ["collator", "segment numbers"])
def test_no_sample_of_a_pack_predicts_the_next_ones_first_label(form, loaded):
    model, eager = patch(loaded("llama", "sdpa")), loaded("llama", "eager")
    batch = dict(BATCHES[form])
    batch["labels"] = batch["input_ids"].where(batch["input_ids"] > 0, -100)
    assert_same(sequence_logprobs(model, batch), logprobs_alone(eager, SAMPLES))
    assert_same(token_logprobs(model, batch).sum(), logprobs_alone(eager, SAMPLES).sum())


@torch.no_grad()
def test_log_probabilities_on_threads(loaded):
    model = patch(loaded("llama", "sdpa")).eval()
    batches = [PackingCollator()(random_samples([n, 24 - n], seed=n)) for n in range(2, 22)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: sequence_logprobs(model, batch), batches))
    assert_same(torch.cat(results), torch.cat([sequence_logprobs(model, x) for x in batches]))
