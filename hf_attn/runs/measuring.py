"""`hf-attn eval`: how well a model or an adapter predicts the targets of some data."""

import math
import sys
from tempfile import TemporaryDirectory
from typing import Any

from hf_attn.runs.base_model import BaseModel, on_device
from hf_attn.runs.config import RunConfig
from hf_attn.runs.data import load_data
from hf_attn.runs.finetuning import loss_by_source, quiet_trainer
from hf_attn.training.dataset import IndexedData
from hf_attn.training.finite import NonFiniteError
from hf_attn.training.objectives.tokens import TokenAccuracy

LARGEST_EXPONENT = math.log(sys.float_info.max)


def measure(config: RunConfig) -> dict[str, Any]:
    """The means over all targets, and each source's loss. Every process calls this."""
    base = BaseModel.open(config, may_be_adapter=True)
    with TemporaryDirectory() as unused:  # Trainer makes its output folder.
        args = config.training_arguments(output_dir=unused)
        whole, held_out = load_data(config, args, base.tokenizer, pairs=False)
        data = IndexedData(held_out or whole, base.row_reader(config, args))
        model = base.load(**on_device(config, args))
        model.is_quantized = False  # Trainer would refuse it as one that cannot be trained.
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
