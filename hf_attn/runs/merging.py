"""An adapter and its base model, saved as one plain model."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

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
    model = _merged(model) if run.adapter else model
    with files.staged(folder) as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        loading.copy_processor(run, staging)


def _merged(adapted: Any) -> Any:
    """Tied embeddings stay tied only if the adapter changes both of their uses alike."""
    embeddings = [x.weight for x in adapted.modules() if isinstance(x, nn.Embedding)]
    linear = (x for x in adapted.modules() if isinstance(x, nn.Linear))
    tied = [layer for layer in linear if any(layer.weight is weight for weight in embeddings)]
    for head in tied:  # peft would add the head's change and the embedding's to the one weight.
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    if tied:  # or peft would warn that it has untied them, though they may be tied again below
        adapted.config.tie_word_embeddings = False
    model = adapted.merge_and_unload()
    if tied:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if alike := torch.equal(embedding.weight, head.weight):
            head.weight = embedding.weight
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = alike
    return model
