from tests.pretend_gpu.device import GPU

# An ordinary run reaches the cases through test_cases.py, which starts a process for them.
collect_ignore = [] if GPU.installed else ["cases"]
