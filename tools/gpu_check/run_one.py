"""Runs one check, and writes its figures. Its arguments are MODULE:NAME, DEVICE and FILE."""

import json
import pkgutil
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    check, device, file = sys.argv[1:]
    figures = pkgutil.resolve_name(check)(torch.device(device))
    Path(file).write_text(json.dumps(figures))
