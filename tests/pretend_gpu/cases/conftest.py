import gc

import pytest
from accelerate.state import AcceleratorState

from tests.pretend_gpu.device import GPU


@pytest.fixture(autouse=True)
def fresh_h100():
    gc.collect()  # Earlier tests' models would count as taken memory, and switch offloading on.
    GPU.reset()
    AcceleratorState._reset_state(reset_partial_state=True)
