import sys

from tests.pretend_gpu.device import GPU

# An ordinary run reaches these through test_cases.py, which starts a process for each folder.
collect_ignore = [] if GPU.installed else ["cases"]
if "tests.pretend_gpu.triton_driver" not in sys.modules:
    collect_ignore += ["real_kernels", "triton_driver.py"]
