"""The widths of each layer of a text decoder, for estimates of time and memory."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from hf_attn.models.parts import WITHOUT_ATTENTION, layer_config, layer_kinds

# The names that families give to each setting, the most telling first.
DENSE = ("intermediate_size_mlp", "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
EXPERT = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
SHARED_WIDTH = ("shared_expert_intermediate_size", "shared_intermediate_size")
SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
LEADING_DENSE = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")


@dataclass(frozen=True, kw_only=True)
class LayerWidths:
    """The sizes of one layer, for each token.

    Attributes:
        attends: False for a recurrent layer, which is given the attention layers' sizes.
        head_dim, value_dim: The size of a query's or a key's head, and of a value's.
        window: The most keys that a query sees. None for its whole sample.
        mlp: The inner width of all the MLPs and experts that one token passes.
        experts: How many routed experts a token passes. 0 in a dense layer.
    """

    attends: bool
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    mlp: int
    experts: int

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def values(self) -> int:
        return self.kv_heads * self.value_dim


def layer_widths(config: PreTrainedConfig) -> list[LayerWidths]:
    """One entry for each layer. They can differ, as Gemma 4's heads do.

    >>> from transformers import Gemma4TextConfig
    >>> sorted({layer.head_dim for layer in layer_widths(Gemma4TextConfig())})
    [256, 512]
    """
    config = config.get_text_config(decoder=True)
    kinds = layer_kinds(config)
    return [
        _of_layer(layer_config(config, index), index, kinds[index % len(kinds)] if kinds else "")
        for index in range(getattr(config, "num_hidden_layers", 1))
    ]


def _of_layer(config: PreTrainedConfig, index: int, kind: str) -> LayerWidths:
    def size(*names: str) -> int:
        """The first of these that is set, or 0. A list has a value for each layer."""
        values = (getattr(config, name, None) for name in names)
        own = (x[index % len(x)] if isinstance(x, list | tuple) and x else x for x in values)
        return next((value for value in own if isinstance(value, int) and value > 0), 0)

    def attention_size(name: str) -> int:
        return size(f"swa_{name}", name) if kind == "sliding_attention" else size(name)

    heads = size("num_attention_heads_per_layer") or attention_size("num_attention_heads") or 1
    head_dim = attention_size("head_dim") or config.hidden_size // heads
    kv_heads = attention_size("num_key_value_heads") or heads
    if size("kv_lora_rank"):  # Latent attention expands its keys and values for each head.
        head_dim, kv_heads = size("qk_nope_head_dim") + size("qk_rope_head_dim") or head_dim, heads
    elif getattr(config, "multi_query", False):
        kv_heads = size("num_kv_heads") if getattr(config, "new_decoder_architecture", 0) else 1
    window = size("attention_chunk_size") if kind == "chunked_attention" else 0
    window = size("sliding_window") if kind in ("sliding_attention", "") else window

    mlp, experts = size(*DENSE) or 4 * config.hidden_size, 0
    if size(*EXPERTS) > 1 and index >= size(*LEADING_DENSE) and _is_sparse(config, index):
        experts, expert = size(*CHOSEN) or 1, size(*EXPERT) or mlp
        mlp = experts * expert + (size(*SHARED_WIDTH) or size(*SHARED_COUNT) * expert)
    return LayerWidths(
        attends=kind not in WITHOUT_ATTENTION,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=attention_size("v_head_dim") or head_dim,
        window=window or None,
        mlp=mlp,
        experts=experts,
    )


def _is_sparse(config: PreTrainedConfig, index: int) -> bool:
    """Whether this layer has experts, in a mixture that may keep some of its layers dense."""
    if kinds := getattr(config, "mlp_layer_types", None):
        return bool(kinds[index % len(kinds)] != "dense")
    if (sparse := getattr(config, "moe_layers", None)) is not None:
        return index in sparse
    return index not in (getattr(config, "mlp_only_layers", None) or ())
