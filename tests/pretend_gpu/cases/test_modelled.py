"""The counts behind the modelled table stay within their targets."""

import pytest

from tests.pretend_gpu.device import GPU
from tests.pretend_gpu.inductor import planning_inductor
from tools.modelled import layer_figures, loss_figures
from tools.workloads import GEMMA_1B, LLAMA_8B


@pytest.fixture(autouse=True)
def real_sizes(fresh_h100):
    with GPU.without_computing(), planning_inductor():
        yield


@pytest.mark.parametrize(("dropout", "most"), [(0.0, 28), (0.05, 40)])
def test_bytes_that_an_uncompiled_layer_keeps(dropout, most):
    assert layer_figures(LLAMA_8B, dropout=dropout, compiled=False)["bytes kept"] <= most


def test_a_compiled_layer_is_modelled_near_its_products():
    assert layer_figures(LLAMA_8B, dropout=0.05, compiled=True)["ratio"] <= 1.3


def test_the_compiled_loss_is_modelled_near_its_floor():
    assert 1 < loss_figures(GEMMA_1B, trained=True, compiled=True)["ratio"] <= 1.5
