"""In a checkout, `patches/` and `recipes/` lie beside this package. Import them from there."""

import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).parent

for _name in ("patches", "recipes"):
    if not (_HERE / _name).is_dir():  # an installed package has them inside
        _spec = importlib.util.spec_from_file_location(
            f"hf_attn.{_name}", _HERE.parent / _name / "__init__.py"
        )
        if _spec is not None:
            sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
            setattr(sys.modules["hf_attn"], _name, sys.modules[_spec.name])
