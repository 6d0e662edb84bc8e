"""The `hf-attn` command, one module a subcommand."""
