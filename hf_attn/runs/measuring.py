"""How well a model or an adapter predicts the targets of some data."""

import math
import sys
from tempfile import TemporaryDirectory
from typing import Any

from hf_attn.runs import loading
from hf_attn.runs.data import load_data
from hf_attn.runs.finetuning import loss_by_source, quiet_trainer
from hf_attn.runs.settings import Values, run_settings, training_arguments
from hf_attn.runs.tokenizer import load_tokenizer
from hf_attn.training.dataset import IndexedData
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.objectives.tokens import TokenAccuracy

LARGEST_EXPONENT = math.log(sys.float_info.max)


def measure(values: Values) -> dict[str, Any]:
    """The means over all targets, and each source's loss. Every process calls this."""
    run = loading.with_base_model(run_settings(values), either=True)
    with TemporaryDirectory() as unused:  # Trainer makes its output folder.
        args = training_arguments(values | {"output_dir": unused})
        tokenizer = load_tokenizer(run)
        reader = loading.row_reader(run, args, tokenizer)
        whole, held_out = load_data(run, args, tokenizer, pairs=False)
        data = IndexedData(held_out or whole, reader)
        model = loading.load_tuned(run, args, tokenizer)
        metrics = quiet_trainer(model, args, objective=TokenAccuracy()).evaluate(data)
    if not (loss := metrics["eval_loss"]) < LARGEST_EXPONENT:
        raise NonFiniteError(f"the loss is {loss}: the weights are broken, or they overflow fp16")
    by_source = loss_by_source(metrics, data)
    return {
        "loss": loss,
        "perplexity": math.exp(loss),
        "token_accuracy": metrics["eval_token_accuracy"],
        "samples": len(data.lengths),
        "targets": int(data.targets.sum()),
        **({"loss_by_source": by_source} if by_source else {}),
    }
