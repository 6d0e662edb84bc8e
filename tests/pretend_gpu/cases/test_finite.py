"""The fp16 scaler's skipped steps are no failure, as long as a lower scale helps."""

import pytest
import torch

from hf_attn.training.finite import NonFiniteError
from tests.pretend_gpu.cases.test_training import gpu_trainer
from tests.pretend_gpu.device import GPU, T4
from tests.short_runs import load


def overflowing(model_folder, output, steps, scale):
    GPU.card = T4
    trainer = gpu_trainer(load(model_folder), output, torch.float16)
    trainer.accelerator.scaler._init_scale = scale
    trainer.model.model.norm.weight.register_hook(
        lambda gradient: gradient * torch.inf if trainer.state.global_step < steps else gradient
    )
    return trainer


def test_a_step_that_the_scaler_skips_is_no_failure(model_folder, tmp_path):
    trainer = overflowing(model_folder, tmp_path, steps=1, scale=128)
    trainer.train()
    assert trainer.state.global_step == 3 and trainer.accelerator.scaler.get_scale() == 64


def test_gradients_that_overflow_at_any_scale_stop_the_run(model_folder, tmp_path):
    with pytest.raises(NonFiniteError, match="the gradient of step 2"):
        overflowing(model_folder, tmp_path, steps=9, scale=2.0**-7).train()
