"""The settings that make a model tiny, under the names that transformers' families give them."""

VOCABULARY = 128
# Whatever a configuration has of these is replaced. Windows and chunks are short enough to matter.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size "
    "encoder_hash_byte_group_vocab",
    24: "index_n_heads indexer_n_heads",  # with few, top-k scores tie at 0, and any may win
    64: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim lru_width",
    32: "intermediate_size intermediate_size_mlp moe_intermediate_size ffn_dim decoder_ffn_dim "
    "encoder_ffn_dim n_inner shared_expert_intermediate_size shared_intermediate_size dff "
    "ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size mlp_intermediate_size "
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim v_head_dim qk_head_dim global_head_dim swa_head_dim kv_lora_rank q_lora_rank "
    "o_lora_rank indexer_head_dim index_head_dim linear_key_head_dim linear_value_head_dim "
    "kv_channels hidden_size_per_layer_input query_pre_attn_scalar mamba_d_state ssm_state_size "
    "mamba_chunk_size mamba_d_head mamba_head_dim linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk indexer_budget "
    "mamba_n_heads mamba_num_heads",
    6: "attention_chunk_size",
    4: "num_attention_heads n_head num_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads sliding_window_size",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "num_experts_per_token "
    "linear_num_key_heads num_global_key_value_heads swa_num_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups num_expert_group",
}
# Some default configurations leave these open, though their models need them.
UNSET = dict.fromkeys(
    (
        "head_dim",
        "num_key_value_heads",
        "num_experts_per_tok",
        "n_routed_experts",
        "n_shared_experts",
        "indexer_n_heads",
        "indexer_kv_heads",
        "indexer_head_dim",
        "indexer_budget",
        "indexer_compress_ratio",
    ),
    1,
)
# Hybrids get an attention layer among their first two.
SECOND_LAYER_ATTENDS = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "attn_layer_indices": [1],
    "block_types": ["recurrent", "attention"],
}
DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "decoder_layers", "encoder_layers", "depth")
# These split RoPE over three axes even when their configuration does not say how.
IMPLIED_MROPE = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text")
_SHARED_BLOCK = {"attention_hidden_size": 128, "attention_head_dim": 32, "use_mamba_kernels": False}
# Sizes that a family derives from others, or that it needs at a certain value. These come last.
BY_TYPE: dict[str, dict[str, object]] = {
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "dbrx": {"n_layers": 2, "n_heads": 4, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "full_attention",
            "mlp",
        ],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_output_size": 64},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "dots3_note_text": {"per_layer_config": {}, "shared_experts_intermediate_size": 32},
    "falcon_h1": {"mamba_d_ssm": 128},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 1, "L_bp_cycles": [1]},
    "kolibri1_1": {"index_num_heads": 2, "index_pool_size": 16, "index_compression": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "state_size": 16, "chunk_size": 16},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 1},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "qwen2_vl_vision": {"embed_dim": 64},
    "xlnet": {"d_head": 16, "d_inner": 32},
    "xlstm": {"embedding_dim": 64, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        **_SHARED_BLOCK,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {
        **_SHARED_BLOCK,
        "num_hidden_layers": 2,
        "layers_block_type": ["linear_attention", "hybrid"],
        "hybrid_layer_ids": [1],
        "mamba_headdim": 16,
        "chunk_size": 16,
    },
    "zaya": {"num_experts_per_tok": 1},
}
