"""`hf-attn check`: is this model exact on packed, padded and generated batches?"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from hf_attn.attention.dispatch import select_attention_backend
from hf_attn.checks.oracle import (
    FLAG_CASES,
    PATCH_CASES,
    SHARING_CASES,
    TOLERANCE,
    CaseResult,
    Expected,
    compare,
    load_for_comparison,
    run_alone,
)
from hf_attn.checks.tiny import random_model, shrink
from hf_attn.errors import UnsupportedError, as_input_error
from hf_attn.patches.apply import patch
from hf_attn.runs.base_model import UNLOADABLE

Load = Callable[[str], PreTrainedModel]  # from the name of an attention implementation
# How a configuration that does not add up shows, as the model is built or run.
STOCK_ERRORS = (
    *UNLOADABLE,
    StrictDataclassError,
    RuntimeError,
    TypeError,
    LookupError,
    AttributeError,
    AssertionError,
)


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

    with as_input_error(f"--device {options.device}", RuntimeError, AssertionError):
        probe = torch.zeros(1, 1, 1, 64, device=options.device)
    try:
        if options.attn == "hf_attn":
            select_attention_backend(probe, probe, probe)
    except UnsupportedError as problem:  # of a backend asked for by name. Every case would refuse.
        print(f"verdict: NOT CHECKED, because {problem}")
        return 1
    with TemporaryDirectory() as tiny_folder:
        with as_input_error(f"cannot load the model {options.model}", *UNLOADABLE):
            config = AutoConfig.from_pretrained(options.model)
        shrunk = " once shrunk (try without --tiny)" if options.tiny else ""
        with as_input_error(f"the model does not run in stock transformers{shrunk}", *STOCK_ERRORS):
            load = _loader(options, config, tiny_folder)
            expected = run_alone(load("eager"))
        mode = "training mode" if expected.training else "eval mode, as it is random in training"
        print(f"{options.model} in {mode}, against each sample alone (limit {TOLERANCE:.0e})")
        results = list(_printed_results(load, options.attn, expected))
    if not all(result.is_safe for result in results):
        print(f"\nverdict: NOT SAFE. Do not use {options.attn} with this model for those cases.")
        return 1
    refused = any(result.verdict == "refused" for result in results)
    print(f"\nverdict: {'exact where it is not refused' if refused else 'exact'}")
    return 0


def _loader(options: argparse.Namespace, config: PreTrainedConfig, tiny_folder: str) -> Load:
    if not options.tiny:
        return partial(load_for_comparison, options.model, device=options.device)
    model = random_model(shrink(config), "eager")
    model.save_pretrained(tiny_folder)
    return partial(load_for_comparison, tiny_folder, device=options.device, model_class=type(model))


def _printed_results(load: Load, attention: str, expected: Expected) -> Iterator[CaseResult]:
    ways = {
        f'attn_implementation="{attention}"': compare(lambda: load(attention), FLAG_CASES, expected)
    }
    if attention == "hf_attn":
        cases = PATCH_CASES | SHARING_CASES
        ways["hf_attn.patch(model)"] = compare(lambda: patch(load("eager")), cases, expected)
    for way, results in ways.items():
        print(f"\n{way:36} {'logits':>8} {'gradients':>10}  verdict")
        for result in results:
            logits, gradients = ("-" if x is None else f"{x:.1e}" for x in result.errors)
            line = f"  {result.case:34} {logits:>8} {gradients:>10}  {result.verdict}"
            print(f"{line}: {result.reason}" if result.reason else line, flush=True)
            yield result
