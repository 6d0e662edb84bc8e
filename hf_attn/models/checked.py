"""The model types that the sweep finds exact wherever they are not refused. Others warn."""

CHECKED = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba bart beam bert
    bert-generation bigbird_pegasus biogpt bitnet blenderbot blenderbot-small camembert codegen
    cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm data2vec-text dbrx deepseek_v2
    deepseek_v3 deepseek_v32 deepseek_v4 diffllama doge dory dots1 dots3_note_text electra
    emu3_text_model ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_h1
    flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4
    glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa
    granitemoe granitemoe_swa granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe
    hy_v3 hy_v4 hyperclovax inkling_text internlm3 iquestcoder jais2 jamba jetmoe kimi_linear
    kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4_text longcat_flash marian
    mbart mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2 minimax_m3_vl_text
    ministral ministral3 mistral mistral4 mistral_large4_text mixtral mllama_text_model
    modernbert-decoder moshi nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt
    param2moe pegasus persimmon phi phi3 phi4_multimodal phimoe plbart qwen2 qwen2_5_omni_text
    qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text qwen4_exp_text qwen4_moe_text
    qwen4_text recurrent_gemma roberta roberta-prelayernorm roc_bert sarvam_mla sarvam_moe
    seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma whisper xlm-roberta xlm-roberta-xl
    xmod youtu zamba zamba2 zaya
    """.split()
)
