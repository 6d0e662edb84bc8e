"""Check every causal language model in the installed transformers, tiny and with random weights.

python -m tools.sweep [MODEL_TYPE ...]
"""

import argparse
import sys
import warnings
from collections import Counter

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_attn.checks.model import compare, is_refusal, run_alone
from hf_attn.checks.tiny import random_model, shrink
from hf_attn.integration.checked import CHECKED
from hf_attn.models.auto import auto_class

# Qwen and Mistral decoders that transformers lists only with its multimodal models.
ALSO = (
    "mistral3",
    "mistral4",
    "mistral_large4",
    "qwen3_vl",
    "qwen3_vl_moe",
)
MODEL_TYPES = {
    *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *(name for name in ALSO if name in CONFIG_MAPPING),
}
MOST_PARAMETERS = 60_000_000  # more means that shrinking missed a size
GOOD = ("exact", "refused", "not buildable")


def check_type(model_type: str) -> tuple[str, str]:
    """The verdict on one model type, and its details."""
    try:
        config = shrink(AutoConfig.for_model(model_type))
        if hasattr(config, "is_decoder"):
            config.is_decoder = True
        with torch.device("meta"):
            size = auto_class(config).from_config(config).num_parameters()
        if size > MOST_PARAMETERS:
            return "not buildable", f"{size:,} parameters after shrinking"
        eager = random_model(config, "eager")
        expected = run_alone(eager)
    except Exception as error:  # Stock transformers alone has run so far.
        return "not buildable", f"{type(error).__name__}: {error}"
    try:
        model = random_model(config, "hf_attn")
    except Exception as error:
        if isinstance(error, KeyError) and error.args == ("hf_attn",):
            return "refused", "at loading: the model has a fixed list of attention classes"
        return "refused" if is_refusal(error) else "FAILED", f"at loading: {error}"
    results = list(compare(model, expected))
    for verdict in ("WRONG", "FAILED", "refused"):
        if found := [result for result in results if result.verdict == verdict]:
            cases = "; ".join(result.case for result in found)
            return verdict, f"{cases}: {found[0].reason or f'logits off by {found[0].logits:.0e}'}"
    listed = config.get_text_config().model_type in CHECKED
    return "exact", "" if listed else "but still warns: it is not in integration/checked.py"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_TYPES))
    model_types = parser.parse_args().model_types
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for model_type in model_types:
        verdict, details = check_type(model_type)
        counts[verdict] += 1
        print(f"{model_type:28} {verdict:14} {' '.join(details.split())[:200]}", flush=True)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"\ntransformers {transformers.__version__}: {totals}")
    return int(any(verdict not in GOOD for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
