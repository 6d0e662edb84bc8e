"""A patched model gives what the stock one gives."""

from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    ContinuousBatchingConfig,
    GenerationConfig,
)
from transformers.models.qwen3_next import modeling_qwen3_next

from hf_attn import ForwardMode, observe, patch
from hf_attn.loss import chunked
from hf_attn.models.families import FAMILIES
from hf_attn.models.parts import model_parts
from hf_attn.patches import recurrent
from tests.helpers import (
    assert_equals_alone,
    assert_same,
    assert_same_gradients,
    labelled,
    pack,
    pad,
    patched_pair,
    random_samples,
    tensor_sizes,
    tiny_config,
)
from tests.models.support import LOADABLE

pytestmark = pytest.mark.filterwarnings("error::UserWarning:hf_attn")
SAMPLES = random_samples([7, 2, 12])
REPLACED = "llama qwen2 qwen2_moe qwen3 qwen3_moe mistral ministral mixtral".split()
UNPADDED = [name for name in LOADABLE if not FAMILIES[name].top_k]
RECURRENT = [name for name in UNPADDED if FAMILIES[name].recurrent]
SCALED = {
    "granitemoe": {"logits_scaling": 3.0},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 2.0},
}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_BYTES", 5 * 4 * 128)


def input_shapes(module):
    shapes = []
    module.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:-1])))
    return shapes


def assert_same_loss(model, stock, batch):
    ours, theirs = model(**batch), stock(**batch)
    assert_same(ours.loss, theirs.loss, 1e-5)
    (ours.loss * 3).backward()
    (theirs.loss * 3).backward()
    assert_same_gradients(model, stock)
    return ours


@pytest.mark.parametrize("family", UNPADDED)
@pytest.mark.parametrize("side", ["left", "right"])
def test_loss_logits_and_gradients_on_real_tokens_only(family, side):
    model, stock = patched_pair(family, **SCALED.get(family, {}))
    batch, embedded = labelled(SAMPLES, side), []
    decoder = model_parts(model)[1]
    last_layer = next(x for x in decoder.modules() if isinstance(x, torch.nn.ModuleList))[-1]
    last_layer.register_forward_hook(lambda _, x, __: embedded.append(x[0].shape[:2]))
    assert not isinstance(assert_same_loss(model, stock, batch).logits, torch.Tensor)
    real = batch["attention_mask"].bool()
    assert_same(model(**batch, return_logits=True).logits[real], stock(**batch).logits[real])
    assert set(embedded) == {(1, 21)}


@pytest.mark.parametrize(
    ("family", "autocast"),
    [
        *((family, False) for family in (*REPLACED, "qwen3_next")),
        *((family, True) for family in ("qwen3", "qwen2_moe", "qwen3_next")),
    ],
)
def test_twenty_steps_agree_with_stock(family, autocast):
    router = (
        {"output_router_logits": True, "router_aux_loss_coef": 0.1}
        if "moe" in family or family == "mixtral"
        else {}
    )

    if autocast:  # All experts: rounding flips top-k choices, even between two stock attentions.
        router["num_experts_per_tok"] = 4

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)  # higher rates make rounding grow
        for step in range(20):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(**labelled(random_samples([9, 3, 14], seed=step % 3))).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    # With larger weights, Qwen3-Next's stock bf16 run itself drifts from its fp32 one.
    spread = 0.03 if autocast and family == "qwen3_next" else 0.05
    ours, theirs = (
        list(losses(model)) for model in patched_pair(family, initializer_range=spread, **router)
    )
    assert ours == pytest.approx(theirs, rel=1e-2 if autocast else 1e-4)
    assert ours[18] < 0.9 * ours[0]


@pytest.mark.parametrize("family", REPLACED)
def test_a_patched_model_is_exact_on_packs(family):
    model, stock = patched_pair(family)
    assert_equals_alone(
        model, model(**pack(SAMPLES, "position_ids", "seq_info")).logits[0], stock, SAMPLES
    )


@pytest.mark.parametrize("return_dict", [True, False])
def test_the_backbone_returns_everything_in_the_callers_shape(return_dict):
    model, stock = patched_pair("mixtral")
    seen, mask = input_shapes(model.model.layers[0].mlp), pad(SAMPLES, "left")["attention_mask"]
    arguments = {
        "inputs_embeds": torch.randn(3, 12, 64),
        "attention_mask": mask,
        "use_cache": False,
    }
    arguments |= {
        "output_hidden_states": True,
        "output_router_logits": True,
        "return_dict": return_dict,
    }
    ours, theirs = model.model(**arguments), stock.model(**arguments)
    assert type(ours) is type(theirs) and seen == [(1, 21)]
    for a, b in zip(
        (ours[0], *ours[1], *ours[2]), (theirs[0], *theirs[1], *theirs[2]), strict=True
    ):
        assert a.shape == b.shape
        assert_same(a.view(3, 12, -1)[mask.bool()], b.view(3, 12, -1)[mask.bool()])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("num_labels", [1, 3], ids=["reward", "classes"])
def test_sequence_classification(side, num_labels):
    def build():
        torch.manual_seed(0)
        return AutoModelForSequenceClassification.from_config(
            tiny_config("qwen2", num_labels=num_labels, pad_token_id=0)
        )

    model, stock = patch(build()), build()
    batch = {
        **pad(SAMPLES, side),
        "labels": torch.tensor([0, 2, 1]) * (1.0 if num_labels == 1 else 1),
    }
    assert_same(assert_same_loss(model, stock, batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_next"])
@torch.no_grad()
def test_the_cache_of_a_padded_batch_can_be_continued(family):
    batch = pad(SAMPLES, "left")
    step = {
        "input_ids": torch.full((3, 1), 9),
        "attention_mask": torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1),
    }
    ours, theirs = (
        m.eval()(**step, past_key_values=m(**batch)[1]).logits
        for m in (x.eval() for x in patched_pair(family))
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_next"])
def test_padding_inside_a_row_keeps_stocks_result(family):
    ids, real = SAMPLES[2][None], torch.tensor([[0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1]])
    with pytest.warns(match="length squared") if family == "mistral" else nullcontext():
        assert_same(*(m(ids, real).logits[real.bool()] for m in patched_pair(family)))


@pytest.mark.parametrize("head", ["tied", "biased", "frozen", "lora", "hooked"])
def test_kinds_of_head(head):
    def changed(model):
        torch.manual_seed(1)
        if head == "biased":
            model.lm_head.bias = torch.nn.Parameter(torch.randn(128))
        if head == "hooked":
            model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
        model.lm_head.requires_grad_(head != "frozen")
        lora = LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
        return get_peft_model(model, lora) if head == "lora" else model

    assert_same_loss(
        *map(changed, patched_pair("llama", tie_word_embeddings=head == "tied")), labelled(SAMPLES)
    )


@pytest.mark.parametrize("extra", ["count", "tensor count", "shift_labels", "tuple"])
def test_loss_arguments(extra):
    (model, stock), batch = patched_pair("llama"), labelled(SAMPLES)
    if extra == "tuple":
        assert_same(*(m(**batch, return_dict=False)[0] for m in (model, stock)))
        return
    shifted = torch.where(batch["input_ids"] > 50, 7, -100)
    more = {
        "count": {"num_items_in_batch": 40},
        "tensor count": {"num_items_in_batch": torch.tensor(40)},
        "shift_labels": {"shift_labels": shifted},
    }
    assert_same_loss(model, stock, batch | more[extra])


def test_fp16_gradients_use_the_loss_scale():
    """Divided by so many items, the gradient of the logits is below fp16's range unless scaled."""
    (model, stock), batch = (
        patched_pair("llama"),
        {**labelled(SAMPLES), "num_items_in_batch": 10**8},
    )
    with torch.autocast("cpu", torch.float16):
        loss = model(**batch).loss
    (loss * 2**22).backward()
    (stock(**batch).loss * 2**22).backward()
    assert_same(model.lm_head.weight.grad, stock.lm_head.weight.grad, 1e-2)


def test_logits_exist_only_at_targets_and_in_chunks():
    model, _ = patched_pair("llama")
    batch, rows = labelled(SAMPLES), input_shapes(model.lm_head)
    with observe(model) as forwards:
        model(**batch)
    assert forwards[0].gather_ids.tolist() == [*range(6), 12, *range(24, 35)]
    assert rows == [(5,), (5,), (5,), (3,), (3, 1)]
    model, _ = patched_pair("llama", vocab_size=3000, hidden_size=16, num_attention_heads=2)
    batch = labelled(random_samples([100, 60]))
    model(**batch)  # Attention makes a constant mask once in a process, which is no logits.
    with tensor_sizes() as sizes:
        model(**batch).loss.backward()
    assert max(sizes) <= 16 * 3000


@pytest.mark.parametrize(
    "use", [lambda x: x.shape, lambda x: x[0], lambda x: x * 2, lambda x: torch.argmax(x)]
)
def test_reaching_for_missing_logits_says_how_to_get_them(use):
    (model, _), batch = patched_pair("llama"), labelled(SAMPLES)
    with pytest.raises((AttributeError, ValueError), match="return_logits=True"):
        use(model(**batch).logits)
    use(model.eval()(**batch).logits)
    use(patch(model, fused_loss=False).train()(**batch).logits)


def test_a_batch_without_targets_has_zero_loss_and_gradients():
    model, _ = patched_pair("llama")
    loss = model(**pad(SAMPLES), labels=torch.full((3, 12), -100)).loss
    loss.backward()
    assert loss == 0 and not any(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("training", [True, False])
def test_labels_that_padding_would_predict_are_left_out_with_a_warning(training):
    (model, stock), batch = patched_pair("llama"), pad(SAMPLES, "left")
    with pytest.warns(UserWarning, match="predicted from padding"):
        loss = model.train(training)(**batch, labels=batch["input_ids"]).loss
    assert_same(loss, stock(**labelled(SAMPLES, "left")).loss)


def test_adapters_that_treat_rows_differently_keep_their_rows():
    def logits(model, config, **more):
        torch.manual_seed(1)
        return get_peft_model(model, config).eval()(**batch, **more).logits[batch["input_ids"] > 0]

    batch, settings = pad(SAMPLES), {"task_type": "CAUSAL_LM", "init_lora_weights": False}
    names = ["default", "__base__", "default"]
    assert_same(
        *(logits(m, LoraConfig(**settings), adapter_names=names) for m in patched_pair("llama"))
    )
    settings["alora_invocation_tokens"] = SAMPLES[0][2:4].tolist()
    assert_same(*(logits(m, LoraConfig(**settings)) for m in patched_pair("llama")))


def test_prompt_tuning_on_a_padded_batch():
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(
            model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )

    assert_same_loss(*map(adapted, patched_pair("llama")), labelled(SAMPLES))


@pytest.mark.parametrize("family", RECURRENT)
@pytest.mark.parametrize("form", ["collator", "positions", "cu_seq_lens", "two rows"])
def test_recurrent_layers_keep_packed_samples_apart(family, form):
    (model, stock), samples = patched_pair(family), random_samples([7, 1, 3, 5])
    patch(model, unpad=False).train(form != "positions").gradient_checkpointing_enable()
    batch = pack(samples, "position_ids", "seq_info")
    seq_info = batch["seq_info"] if form == "collator" else batch.pop("seq_info")
    if form == "cu_seq_lens":
        batch |= {"cu_seq_lens_q": seq_info.cu_seqlens_q, "cu_seq_lens_k": seq_info.cu_seqlens_k}
    if form == "two rows":
        batch = {key: value.view(2, 8) for key, value in batch.items()}
    assert_equals_alone(model, model(**batch).logits.flatten(0, 1), stock, samples)


def test_recurrent_kernels_get_the_boundaries(monkeypatch):
    rule, convolve = (
        modeling_qwen3_next.torch_chunk_gated_delta_rule,
        modeling_qwen3_next.causal_conv1d_fn,
    )
    calls = []

    def varlen_rule(q, k, v, g, beta, cu_seqlens=None, **_):
        calls.append(q.shape[1])
        lengths = [q.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        parts = zip(*(x.split(lengths, dim=1) for x in (q, k, v, g, beta)), strict=True)
        return torch.cat(
            [rule(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts], dim=1
        ), None

    def varlen_convolve(x, *weights, activation, seq_idx=None, **_):
        lengths = [x.shape[2]] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat(
            [convolve(part, *weights, activation) for part in x.split(lengths, dim=2)], dim=2
        )

    monkeypatch.setattr(recurrent, "has_kernels", lambda _: True)
    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", varlen_rule)
    monkeypatch.setattr(modeling_qwen3_next, "causal_conv1d_fn", varlen_convolve)
    model, stock = patched_pair("qwen3_next")
    logits = model(**pack(SAMPLES, "position_ids", "seq_info")).logits[0]
    assert set(calls) == {21}
    assert_equals_alone(model, logits, stock, SAMPLES)


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "qwen2_moe"])
def test_continuous_batching_gives_eagers_greedy_output(family):
    (model, stock), prompts = (
        (m.eval() for m in patched_pair(family)),
        random_samples([3, 21, 6, 14]),
    )
    generation = GenerationConfig(
        max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    batching = ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    with observe(model) as forwards:
        results = model.generate_batch(
            [ids.tolist() for ids in prompts], generation, batching, progress_bar=False
        )
    expected = [
        stock.generate(ids[None], max_new_tokens=6, eos_token_id=None)[0, -6:].tolist()
        for ids in prompts
    ]
    assert [result.generated_tokens for result in results.values()] == expected
    assert {ForwardMode.MIXED, ForwardMode.DECODE} <= {forward.mode for forward in forwards}
