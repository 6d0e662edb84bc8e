"""`attn_implementation="hf_attn"`: the registrations, and reading boundaries out of a call."""
