"""`attn_implementation="hf_attn"` in training: every way that a batch can state its boundaries."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, DataCollatorWithFlattening

from hf_attn import PackingCollator, SeqInfo
from hf_attn.attention import boundaries
from tests.helpers import (
    CORE,
    assert_equals_alone,
    assert_same,
    assert_same_gradients,
    labelled,
    logits_alone,
    model_pair,
    pack,
    pad,
    random_samples,
    tensor_sizes,
    tiny_config,
)

# An ordinary batch of a known family must neither warn nor take the general path.
pytestmark = pytest.mark.filterwarnings("error::UserWarning:hf_attn")
SAMPLES = random_samples([7, 1, 12, 4])
CUMULATIVE = torch.tensor([0, 7, 8, 20, 24, 24], dtype=torch.int32)


def flattened(**options):
    batch = DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in SAMPLES])
    return {key: value for key, value in batch.items() if key != "labels"}


def three_rows():
    """The first row holds two samples, and two rows end in padding."""
    rows = [SAMPLES[:2], SAMPLES[2:3], SAMPLES[3:]]
    batch = pad([torch.cat(row) for row in rows])
    positions = pad([pack(row, "position_ids")["position_ids"][0] for row in rows])["input_ids"]
    return {**batch, "position_ids": positions}


BATCHES = {
    "collator": pack(SAMPLES, "position_ids", "seq_info"),
    "seq_info alone": pack(SAMPLES, "seq_info"),
    "positions": pack(SAMPLES, "position_ids"),
    "positions and an all-ones mask": {
        **pack(SAMPLES, "position_ids"),
        "attention_mask": torch.ones(1, 24),
    },
    "cu_seq_lens alone": {
        **pack(SAMPLES),
        "cu_seq_lens_q": CUMULATIVE,
        "cu_seq_lens_k": CUMULATIVE,
    },
    "flattening": flattened(),
    "flattening with cu_seq_lens": flattened(return_flash_attn_kwargs=True),
    "flattening with seq_idx alone": flattened(return_position_ids=False, return_seq_idx=True),
    "segment numbers": {
        "input_ids": torch.cat([*SAMPLES, torch.tensor([0])])[None],
        "attention_mask": torch.tensor([[1] * 7 + [2] + [3] * 12 + [4] * 4 + [0]]),
    },
    "packed and padded rows": three_rows(),
    "right padding": pad(SAMPLES, "right"),
    "left padding": pad(SAMPLES, "left"),
}


def real_logits(model, batch, **more):
    return model(**batch, **more).logits[batch["input_ids"] > 0]


@pytest.mark.parametrize("family", CORE)
@pytest.mark.parametrize("form", BATCHES)
@pytest.mark.parametrize("use_cache", [False, True])
def test_every_form_of_batch_equals_each_sample_alone(family, form, use_cache):
    model, eager = model_pair(family)
    assert_equals_alone(
        model, real_logits(model, BATCHES[form], use_cache=use_cache), eager, SAMPLES
    )


@pytest.mark.parametrize("family", CORE)
def test_a_plain_batch_equals_each_sample_alone(family):
    (model, eager), samples = model_pair(family), random_samples([9, 9])
    assert_equals_alone(model, model(torch.stack(samples)).logits.flatten(0, 1), eager, samples)


def test_one_row_of_positions_serves_every_row():
    (model, eager), samples = model_pair("llama"), random_samples([3, 2, 3, 2])
    logits = model(
        torch.cat(samples).view(2, 5), position_ids=torch.tensor([[0, 1, 2, 0, 1]])
    ).logits
    assert_equals_alone(model, logits.flatten(0, 1), eager, samples)


@pytest.mark.parametrize("seed", range(12))
def test_random_packs_equal_each_sample_alone(seed):
    rng = random.Random(seed)
    model, eager = model_pair(rng.choice(CORE))
    samples = random_samples(
        [rng.randint(1, rng.choice([4, 40])) for _ in range(rng.randint(2, 12))], seed
    )
    batch = pack(samples, *rng.choice([["position_ids"], ["position_ids", "seq_info"]]))
    assert_equals_alone(model, model(**batch).logits[0], eager, samples)


@pytest.mark.parametrize("family", CORE)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("form", ["collator", "positions", "segment numbers", "left padding"])
def test_lora_with_checkpointing(family, reentrant, form):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(
            model, LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )

    model, eager = map(adapted, model_pair(family))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_equals_alone(model, real_logits(model.train(), BATCHES[form]), eager, SAMPLES)


def test_two_forwards_before_one_backward_keep_their_own_boundaries():
    (model, eager), others = model_pair("qwen2"), random_samples([20, 4], seed=1)
    model.train().gradient_checkpointing_enable()
    logits = [model(**pack(samples, "position_ids")).logits[0] for samples in (SAMPLES, others)]
    assert_equals_alone(model, torch.cat(logits), eager, SAMPLES + others)


def test_threads_keep_their_own_boundaries():
    model, eager = model_pair("llama")
    packs = [random_samples([n, 24 - n], seed=n) for n in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda samples: model(**pack(samples, "position_ids")), packs))
    for samples, result in zip(packs, results, strict=True):
        assert_same(result.logits[0], logits_alone(eager, samples))


def test_seq_info_comes_before_cu_seq_lens_and_those_before_positions():
    model, eager = model_pair("llama")
    decoy = {"position_ids": torch.arange(24)[None]}
    with_cu = {**BATCHES["cu_seq_lens alone"], **decoy}
    with_info = {**BATCHES["seq_info alone"], "cu_seq_lens_q": torch.tensor([0, 24]), **decoy}
    for batch in (with_cu, with_info):
        assert_same(model(**batch).logits[0], logits_alone(eager, SAMPLES))


@pytest.mark.parametrize(
    ("form", "reads"), [("collator", 0), ("positions", 1), ("right padding", 1)]
)
def test_tensors_are_read_once_a_forward_and_never_with_seq_info(form, reads, monkeypatch):
    model, _ = model_pair("llama", num_hidden_layers=5)
    model.train().gradient_checkpointing_enable()
    seen, to_host = [], boundaries.to_host
    monkeypatch.setattr(boundaries, "to_host", lambda x: seen.append(x) or to_host(x))
    model(**BATCHES[form]).logits.sum().backward()
    assert sum(isinstance(x, torch.Tensor) for x in seen) == reads


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_nothing_is_as_big_as_pack_by_pack(family):
    (model, _), samples = model_pair(family), random_samples([300, 17, 400, 307])
    for batch in (pack(samples, "position_ids"), pad([samples[1], torch.cat(samples)], "left")):
        with tensor_sizes() as sizes:
            model(**batch, use_cache=False).logits.sum().backward()
        assert max(sizes) < 1024 * 1024 / 2


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"seq_info": SeqInfo.from_lengths([7, 16])}, "cover 23 queries.*has 24"),
        ({"cu_seq_lens_q": torch.tensor([0, 7, 25])}, "cover 25 queries.*has 24"),
        ({"seq_info": (7, 17)}, "must be a SeqInfo"),
        ({"attention_mask": torch.ones(1, 20)}, "a column for each"),
        ({"position_ids": torch.tensor([[0]])}, r"shape \(1, 1\)"),
    ],
)
@pytest.mark.parametrize("use_cache", [False, True])
def test_boundaries_that_do_not_add_up_are_an_error(extra, message, use_cache):
    with pytest.raises(ValueError, match=message):
        model_pair("llama")[0](**pack(SAMPLES), **extra, use_cache=use_cache)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", [PrefixTuningConfig, PromptTuningConfig])
def test_virtual_tokens_are_exact_when_padded_and_refused_when_packed(method):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, method(task_type="CAUSAL_LM", num_virtual_tokens=3))

    model, eager = map(adapted, model_pair("llama"))
    batch = BATCHES["right padding"]
    real = batch["attention_mask"].bool()
    assert_same(model(**batch).logits[:, -12:][real], eager(**batch).logits[:, -12:][real])
    for form in ("collator", "positions", "cu_seq_lens alone", "segment numbers"):
        with pytest.raises(ValueError, match="prefix and prompt tuning"):
            model(**BATCHES[form])


def test_a_saved_model_loads_without_hf_attn(tmp_path):
    """The same fresh process shows that importing hf_attn leaves the grids out."""
    model, _ = model_pair("llama")
    model.save_pretrained(tmp_path)
    script = (
        "import sys, torch, transformers;"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]);"
        "assert 'hf_attn' not in sys.modules;"
        "torch.save(model(torch.tensor([[5, 6, 7]])).logits, sys.argv[1] + '/logits.pt');"
        "import hf_attn; assert 'hf_attn.grids' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_same(model(torch.tensor([[5, 6, 7]])).logits, torch.load(tmp_path / "logits.pt"))


@pytest.mark.parametrize("form", ["collator", "positions"])
def test_what_takes_a_row_for_a_sample_refuses_packs(form):
    config, replica = tiny_config("llama", pad_token_id=0), model_pair("llama")[0]
    replica._is_replica = True  # as nn.DataParallel marks its copies
    activated = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2])
    models = {
        "one result a row": AutoModelForSequenceClassification.from_config(
            config, attn_implementation="hf_attn"
        ),
        "activated LoRA": get_peft_model(model_pair("llama")[0], activated),
        "DataParallel": replica,
    }
    for message, model in models.items():
        with pytest.raises(ValueError, match=message):
            model(**BATCHES[form])
        assert len(model(**BATCHES["right padding"]).logits) == 4


@pytest.mark.parametrize("way", ["forward", "assigned"])
@pytest.mark.parametrize("form", ["collator", "positions", "segment numbers", "left padding"])
def test_a_call_past_the_hooks_is_refused_and_the_named_fix_works(way, form):
    (model, eager), batch = model_pair("qwen2"), BATCHES[form]
    if way == "assigned":
        model = model_pair("qwen2")[1]
        model.config._attn_implementation = "hf_attn"
    with pytest.raises(
        ValueError, match=r"Call the model or its backbone.*set_attn_implementation"
    ):
        (model.model.forward if way == "forward" else model.model)(**batch)
    model.set_attn_implementation("hf_attn")
    hidden = model.model(**batch)[0]
    assert_same(model.lm_head(hidden)[batch["input_ids"] > 0], logits_alone(eager, SAMPLES))


def test_a_router_loss_does_not_count_the_filler():
    model, eager = model_pair("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    batch = PackingCollator(pad_to_multiple_of=64)(SAMPLES)
    ours, theirs = model(**batch), eager(**labelled(SAMPLES))
    assert_same(ours.aux_loss, theirs.aux_loss)
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(model, eager)
