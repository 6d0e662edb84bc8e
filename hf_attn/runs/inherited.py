"""Flags that `train` accepts but cannot obey as written. Most are inherited from Trainer.

One that would mislead is made to work, or is refused. One that merely does nothing gets a warning,
because the settings that earlier runs saved may hold it.
"""

import importlib.util
import warnings

from hf_attn.errors import InputError
from hf_attn.runs.settings import Values

NEVER_USED = {
    "samples are packed in the training process itself": "dataloader_num_workers "
    "dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context "
    "dataloader_in_order remove_unused_columns keep_columns label_names length_column_name",
    "evaluation packs up to --max_tokens, in the precision of training": "bf16_full_eval "
    "fp16_full_eval per_device_eval_batch_size",
    "no predictions are collected; see hf-attn generate": "do_predict prediction_loss_only "
    "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object include_for_metrics "
    "batch_eval_metrics",
    "tokens are always counted over all ranks": "average_tokens_across_devices "
    "include_num_input_tokens_seen",
    "training uses no cache": "use_cache",
    "a loss that is not finite stops the run": "logging_nan_inf_filter",
    "SIGTERM always saves a checkpoint": "enable_jit_checkpoint",
}
LORA = "lora_alpha lora_dropout lora_target_modules lora_modules_to_save lora_config"


def settle(values: Values, defaults: Values) -> Values:
    """The values to train with: those that would do nothing are set back to their defaults."""
    values, evaluates = dict(values), bool(values["holdout"] or values["eval_data"])
    if evaluates and values["eval_steps"] and values["eval_strategy"] == "no":
        values["eval_strategy"] = "steps"
    if values["save_strategy"] == "best":
        values["metric_for_best_model"] = values["metric_for_best_model"] or "loss"
    _refuse_misleading(values, evaluates)
    for reason, names in _unused(values, evaluates).items():
        changed = [name for name in names.split() if values.get(name) != defaults.get(name)]
        for name in changed:
            warnings.warn(f"hf_attn: --{name} does nothing here, as {reason}.", stacklevel=1)
            values[name] = defaults[name]
    return values


def _refuse_misleading(values: Values, evaluates: bool) -> None:
    if not values["do_train"]:
        raise InputError(
            "--do_train false leaves nothing to do. To measure a model without training it, use "
            "hf-attn eval."
        )
    if values["eval_strategy"] != "no" and not evaluates:
        raise InputError(
            "--eval_strategy needs samples to evaluate on: add --holdout N, or --eval_data"
        )
    if values["metric_for_best_model"] not in (None, "loss", "eval_loss"):
        raise InputError("--metric_for_best_model can only be loss, which is all that is measured")
    if values["save_strategy"] == "best" and values["eval_strategy"] == "no":
        raise InputError("--save_strategy best would never save: add --eval_strategy")
    if values["max_steps"] == 0:
        raise InputError("--max_steps 0 would train whole epochs: give 1 or more, or leave it out")
    if values["use_liger_kernel"] and importlib.util.find_spec("liger_kernel") is None:
        raise InputError("--use_liger_kernel needs a package: pip install liger-kernel")
    if values["streaming"] and values["max_steps"] < 1:
        raise InputError("a stream has no length: add --max_steps N")


def _unused(values: Values, evaluates: bool) -> dict[str, str]:
    """For each reason that holds in this run, the flags that it makes pointless."""
    unused = dict(NEVER_USED)
    if values["train_sampling_strategy"] != "sequential":
        unused["packing leaves no padding to save"] = "train_sampling_strategy"
    if values["tokens_per_step"]:
        reason = "--tokens_per_step sets the size of a step, and --max_tokens that of a forward"
        unused[reason] = "per_device_train_batch_size gradient_accumulation_steps"
    if not evaluates:
        unused["there is no --eval_data or --holdout"] = "do_eval eval_steps eval_delay"
    if values["objective"] != "dpo":
        unused["--objective is not dpo"] = "dpo_beta dpo_loss dpo_label_smoothing dpo_sft_weight"
    if values["adapter"] and values["lora_rank"]:
        unused["--adapter brings its own settings"] = f"lora_rank {LORA}"
    if not values["lora_rank"]:
        unused["--lora_rank 0 trains every weight"] = LORA
    if not values["push_to_hub"]:
        hub = "hub_model_id hub_private_repo hub_strategy hub_always_push hub_revision hub_token"
        unused["--push_to_hub is off"] = hub
    return unused
