"""The model types that hf_attn knows, and how each differs from Llama.

A type is listed only if `make sweep` finds it exact wherever it is not refused. Unless its entry
says otherwise, its layers treat each token by itself apart from attention, and its loss is the
usual one, on the logits of a single head. What its configuration shows, such as state-space layers
or a window, needs no entry: `Capabilities` reads that.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a model type differs from Llama.

    A setting is named by its path from the model, as the model's `forward` reads it. A path that
    starts with `config.` leads into the text decoder's configuration.

    Attributes:
        attention_only: Why the patch neither repacks its batches nor fuses its loss.
        own_loss: Why its loss is not fused, although its batches are repacked.
        logit_scale, logit_divisor, logit_softcap: The settings that multiply, divide and cap the
            head's output.
        router_weight: The setting that weighs its router loss.
        changes_hidden_states: It computes with the decoder's output before the head gets that.
        unshifted_loss: Its loss compares each position with its own label, not with the next.
        recurrent: It has gated delta-rule layers, as `linear_attn`, and may have n-gram
            layers, as `ple`.
        top_k: Its attention layers have an `indexer`, which chooses each query's keys one by one,
            or in groups of neighbours.
        positions: Where its positions come from: `position_ids` or else the column, the same or
            else the padding mask, or a count of its own that cannot restart with a sample.
        absolute_rope: It scales queries by their position, or each dimension in its own way after
            RoPE. Where a sample's positions start then matters.
        minds_padding: The padding that changes its results.
        loops: It runs layers several times, with more places in its cache than it has layers.
        drops_keywords: Its layers pass no keywords on to attention.
        head_drops_keywords: Its head passes none on to its decoder.
        reads_mask: Its layers compute with the attention mask, which must be a real tensor.
    """

    attention_only: str | None = None
    own_loss: str | None = None
    logit_scale: str | None = None
    logit_divisor: str | None = None
    logit_softcap: str | None = None
    router_weight: str = "router_aux_loss_coef"
    changes_hidden_states: bool = False
    unshifted_loss: bool = False
    recurrent: bool = False
    top_k: Literal["tokens", "groups"] | None = None
    positions: Literal["column", "mask", "own"] = "column"
    absolute_rope: bool = False
    minds_padding: Literal["left", "any"] | None = None
    loops: bool = False
    drops_keywords: bool = False
    head_drops_keywords: bool = False
    reads_mask: bool = False


def _each(names: str, family: Family) -> dict[str, Family]:
    return dict.fromkeys(names.split(), family)


_CAPPED = Family(logit_softcap="config.final_logit_softcapping")
_BERT = Family(attention_only="BERT's kin are mostly encoders, with poolers that go by rows")
_BART = Family(
    attention_only="the BART family numbers its positions itself, and has a loss of its own",
    unshifted_loss=True,
    positions="own",
    minds_padding="left",
)

# By `model_type`. A composite has an entry for its head, and one for its text decoder's layers.
FAMILIES = {
    **_each(
        """
        afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bitnet codegen ctrl
        cwm dbrx deepseek_v2 deepseek_v3 deepseek_v4 diffllama dots1 dots3_note_text emu3_text_model
        ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo flint gemma gemma3 glm glm4
        glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj helium hy_v3 idefics3
        internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3
        llama llama4 llama4_text longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2
        minimax_m3_vl_text ministral ministral3 mistral mistral3 mistral4 mixtral moshi nemotron_h
        olmo olmo2 olmo3 olmo_hybrid olmoe param2moe persimmon phi phi3 phimoe qwen2 qwen2_5_vl
        qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_asr qwen3_moe qwen3_vl
        qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text sarvam_mla sarvam_moe seed_oss smollm3 smolvlm
        solar_open starcoder2 video_llama_3 youtu zamba zamba2 zaya
        """,
        Family(),
    ),
    # Their logits or their loss differ.
    **_each(
        """
        beam gemma2 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text
        nanochat vaultgemma
        """,
        _CAPPED,
    ),
    **_each("cohere cohere2 cohere2_moe cohere_compass_text", Family(logit_scale="logit_scale")),
    **_each(
        "granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared",
        Family(logit_divisor="config.logits_scaling"),
    ),
    **_each("hy_v4 minicpm3 modernbert-decoder", Family(changes_hidden_states=True)),
    "bamba": Family(own_loss="its loss has a term over all its logits"),
    "falcon_h1": Family(logit_scale="model.lm_head_multiplier"),
    "hyperclovax": Family(logit_scale="config.logits_scaling"),
    "inkling_text": Family(own_loss="it cuts its logits to a smaller vocabulary"),
    "jetmoe": Family(router_weight="aux_loss_coef"),
    "recurrent_gemma": Family(logit_softcap="config.logits_soft_cap", minds_padding="left"),
    # Their layers differ.
    **_each("qwen3_next qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text", Family(recurrent=True)),
    **_each(
        "qwen4 qwen4_text qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text",
        Family(recurrent=True, top_k="groups"),
    ),
    **_each("deepseek_v32 glm_moe_dsa", Family(top_k="tokens")),
    "mistral_large4_text": Family(top_k="tokens", absolute_rope=True),
    "mistral_large4": replace(_CAPPED, top_k="tokens"),
    "dory": Family(loops=True, absolute_rope=True),
    **_each("hunyuan_v1_dense hunyuan_v1_moe", Family(absolute_rope=True)),
    "hrm_text": Family(loops=True),
    **_each("nemotron stablelm", Family(drops_keywords=True)),
    "falcon": Family(drops_keywords=True, head_drops_keywords=True),
    **_each("biogpt opt", Family(positions="mask")),
    "kolibri1_1": Family(minds_padding="any"),
    # Only their attention is changed.
    **_each("bert bert-generation electra ernie roc_bert", _BERT),
    **_each(
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod",
        replace(_BERT, positions="own", minds_padding="left"),
    ),
    **_each("bart bigbird_pegasus blenderbot blenderbot-small marian mbart pegasus plbart", _BART),
    "whisper": Family(
        attention_only="Whisper reads audio through cross-attention",
        unshifted_loss=True,
        minds_padding="left",
    ),
    "doge": Family(attention_only="Doge makes a mask of its own for each row", reads_mask=True),
    **_each(
        "mllama mllama_text_model",
        Family(
            attention_only="Llama 3.2 Vision reads images through cross-attention, whose masks go "
            "by rows"
        ),
    ),
    **_each(
        """
        cosmos3_edge cosmos3_edge_text glm46v glm4v glm4v_moe glm4v_moe_text glm4v_text glm_ocr
        glm_ocr_text muse_glimmer muse_glimmer_text paddleocr_vl paddleocr_vl_text
        """,
        Family(attention_only="hf_attn does not know how this model's images reach its decoder"),
    ),
    "phi4_multimodal": Family(attention_only="Phi-4's decoder embeds images and audio itself"),
    "qwen2_audio": Family(
        attention_only="Qwen2-Audio has a loss of its own, and may stretch its text around audio"
    ),
    **_each(
        "qwen2_5_omni_text qwen2_5_omni_thinker qwen3_omni_moe_text qwen3_omni_moe_thinker",
        Family(
            attention_only="Qwen-Omni always computes all its logits, and feeds its states to a "
            "talker"
        ),
    ),
}


def family_of(model_type: str) -> Family:
    """The type's entry. For one that is not listed, only the attention is known."""
    return FAMILIES.get(model_type) or Family(
        attention_only=f"hf_attn knows only the attention of {model_type}"
    )
