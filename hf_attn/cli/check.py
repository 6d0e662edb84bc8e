"""`hf-attn check`: is this model exact on packed, padded and generated batches?"""

import argparse
from typing import Any

import torch
from transformers import AutoConfig

from hf_attn.checks.model import TOLERANCE, Expected, compare, is_refusal, run_alone
from hf_attn.checks.tiny import random_model, shrink
from hf_attn.errors import InputError
from hf_attn.models.auto import auto_class

MOST_WITH_ALL_GRADIENTS = 50_000_000  # parameters


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hf-attn check",
        description="Compare logits and gradients with each sample run alone through eager "
        "attention, in fp32. Exits with 1 if a case is wrong or fails; a refusal is safe.",
    )
    parser.add_argument("model", help="a model's name on the Hub, or its folder")
    parser.add_argument("--tiny", action="store_true", help="shrink it and use random weights")
    parser.add_argument("--attn", default="hf_attn", help="the implementation to check")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(argv)

    expected = _expected(options)
    try:
        model = _load(options, options.attn)
    except ValueError as error:
        if not is_refusal(error):
            raise
        print(f"verdict: refused at loading. {error}")
        return 0
    print(
        f"{options.model} with {options.attn}, against each sample alone (limit {TOLERANCE:.0e})\n"
    )
    print(f"{'case':34} {'logits':>8} {'gradients':>10}  verdict")
    verdicts = set()
    for result in compare(model, expected):
        logits, gradients = (
            "-" if x is None else f"{x:.1e}" for x in (result.logits, result.gradients)
        )
        line = f"{result.case:34} {logits:>8} {gradients:>10}  {result.verdict}"
        print(f"{line}: {result.reason}" if result.reason else line, flush=True)
        verdicts.add(result.verdict)
    if verdicts - {"exact", "refused"}:
        print(
            f"\nverdict: NOT SAFE. Do not use {options.attn} with this model for the cases above."
        )
        return 1
    print(f"\nverdict: {'exact' if verdicts == {'exact'} else 'exact where it is not refused'}")
    return 0


def _expected(options: argparse.Namespace) -> Expected:
    try:
        return run_alone(_load(options, "eager"))
    except (RuntimeError, TypeError, IndexError, KeyError, AttributeError, AssertionError) as error:
        fix = (
            "Its configuration may not survive shrinking: try without --tiny."
            if options.tiny
            else ""
        )
        raise InputError(f"the model does not run with eager attention ({error}). {fix}") from error


def _load(options: argparse.Namespace, attention: str) -> Any:
    config = AutoConfig.from_pretrained(options.model)
    if options.tiny:
        model = random_model(shrink(config), attention)
    else:
        model = auto_class(config).from_pretrained(
            options.model, attn_implementation=attention, dtype=torch.float32
        )
    if model.num_parameters() > MOST_WITH_ALL_GRADIENTS:
        # Norms and biases sit in every layer, and their gradients take no room.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.ndim == 1)
    return model.to(options.device).eval()
