from hf_attn.grids.neighborhood import neighborhood_attention as neighborhood_attention  # TEMP-ALIAS # fmt: skip # noqa: E501, I001
