"""Loading the optional kernel libraries, which may be missing, broken or out of reach.

Each loader returns the module, or the reason why it cannot be used and what to do about it.
"""

import importlib
import importlib.util
import os
import textwrap
from functools import cache
from types import ModuleType


@cache
def load(module: str, fix: str) -> ModuleType | str:
    """An installed library."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A mismatched binary can raise anything; the reason is passed on.
        missing = isinstance(error, ModuleNotFoundError) and error.name == module.split(".")[0]
        if missing:
            return f"is not installed ({fix})"
        return f"is installed but fails to import: {_one_line(error)} (reinstall: {fix})"


def why_hub_is_off() -> str | None:
    """Why no kernel can come from the Hugging Face Hub. It asks nothing of the network."""
    switch = os.environ.get("USE_HUB_KERNELS", "YES")
    if switch.upper() not in ("1", "ON", "Y", "YES", "TRUE"):  # as transformers reads it
        return f"is switched off by USE_HUB_KERNELS={switch}"
    if importlib.util.find_spec("kernels") is None:
        return "needs the kernels package (pip install kernels)"
    return None


@cache
def load_from_hub(repository: str) -> ModuleType | str:
    """A kernel from the Hub, in the version that transformers uses. This may download it."""
    from transformers.integrations.hub_kernels import get_attn_kernel_version

    version = get_attn_kernel_version(repository)
    try:
        kernels = importlib.import_module("kernels")
        module: ModuleType = kernels.get_kernel(repository, version=version)
    except Exception as error:  # The network and a downloaded binary can raise anything, too.
        cause = textwrap.shorten(_one_line(error), 300)  # It may list every build there is.
        return f"cannot be loaded from {repository}, version {version}: {cause}"
    return module


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
