"""An adapter and its base model, saved as one plain model."""

from pathlib import Path

from hf_attn.errors import InputError
from hf_attn.runs import files, loading
from hf_attn.runs.settings import RunSettings
from hf_attn.runs.tokenizer import load_tokenizer


def merge(run: RunSettings, folder: Path) -> None:
    run = loading.with_base_model(run, either=True)
    with files.locked(folder):
        if not files.is_empty(folder):
            raise InputError(f"{folder} is not empty. Choose another --output_dir.")
        save_merged(run, folder)


def save_merged(run: RunSettings, folder: Path) -> None:
    """In the type that the base model was saved in, and neither sharded nor quantised by us."""
    run = RunSettings(model=run.model, adapter=run.adapter)
    tokenizer = load_tokenizer(run)
    model = loading.load_tuned(run, None, tokenizer)
    model = model.merge_and_unload() if run.adapter else model
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        # An adapter may have trained the two apart, and loading must not tie them again.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
    with files.staged(folder) as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
