"""A carried prefix takes a GPU's kernels, never waits for the device, and bounds the memory."""

import pytest
import torch

from tests.helpers import assert_same
from tests.parallel.steps import forward_sizes, gradient, one_step, random_rows, tiny
from tests.parallel.test_carry import GROUP, SHARED, answers
from tests.pretend_gpu.device import GPU
from tests.short_runs import mean_loss

ON_GPU = {**SHARED, "use_cpu": False}


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_carry_in_bf16_is_close_to_each_sample_alone(family):
    model, eager = tiny(family).cuda(), tiny(family, attn_implementation="eager")
    sizes = forward_sizes(model)
    with GPU.recording() as recording:
        ours = one_step(model, GROUP, ON_GPU | {"bf16": True, "logging_steps": 9})[1]
    assert (40, False) in sizes
    assert {x.dtype for x in recording.launches if "attention" in x.name} == {torch.bfloat16}
    assert not [wait for wait in recording.our_waits if "finite.py" not in wait[0]]
    for name, grad in gradient(eager, mean_loss(eager, GROUP)).items():
        assert_same(ours[name].cpu(), grad, 8e-2)


def test_memory_does_not_grow_with_the_copies_of_a_prompt():
    prompt, peaks = random_rows([200])[0]["input_ids"], []
    for count in (46, 92):  # two forwards of branches, and four
        model = tiny().cuda()
        with GPU.recording() as recording:
            one_step(model, answers(prompt, count, 9), ON_GPU | {"bf16": True, "max_tokens": 210})
        peaks.append(recording.peak_bytes)
    assert peaks[1] < 1.1 * peaks[0]
