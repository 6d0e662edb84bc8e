"""A model's weight files: read one tensor at a time, and written again with some changed."""

import json
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils.hub import cached_file

from hf_attn.errors import ResultError, as_input_error
from hf_attn.models.parts import PLAIN_DTYPES

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ROUNDED_AT_ONCE, READ_BACK = 2**22, 2**14  # elements of a tensor


def weight_files(model: str, revision: str | None = None) -> list[Path]:
    """The files that transformers would load for a folder or a name on the Hub, if any."""

    def find(name: str) -> Path:
        return Path(str(cached_file(model, name, revision=revision)))

    for single in (SINGLE, "pytorch_model.bin"):
        with suppress(OSError):
            return [find(single)]
        try:
            index = find(f"{single}.index.json")
        except OSError:
            continue
        with as_input_error(f"cannot load the model {model}", OSError, ValueError, KeyError):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [find(shard) for shard in shards]
    return []


def read_shard(file: Path) -> dict[str, Tensor]:
    """The tensors are mapped from the disk, so only those that are used take memory."""
    damage = (SafetensorError, UnpicklingError, EOFError, RuntimeError, OSError)
    with as_input_error(f"{file} is damaged", *damage):
        if file.suffix == ".safetensors":
            return load_file(file)
        tensors: dict[str, Tensor] = torch.load(
            file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)
        )
    return tensors


def checksum(files: list[Path]) -> int:
    """Of a few rows of every weight, in bf16: a copy in other shards or in fp32 has the same."""
    total = 0
    for file in files:
        for key, tensor in read_shard(file).items():
            rows = tensor.reshape(-1, *tensor.shape[-1:])
            if tensor.numel() > 2**16:
                rows = rows[:: max(len(rows) // 16, 1)]
            values = rows.bfloat16().flatten().view(torch.int16).numpy().tobytes()
            total ^= zlib.crc32(key.encode() + values)
    return total


def round_stochastically(value: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Up or down, with the odds that keep the mean. Rounding to nearest undoes small updates.

    >>> rounded = round_stochastically(torch.full([10000], 1.002), torch.bfloat16, seed=0)
    >>> rounded.unique().tolist(), round(rounded.float().mean().item(), 3)
    ([1.0, 1.0078125], 1.002)
    """
    rounded = value.to(dtype, memory_format=torch.contiguous_format, copy=True)
    if dtype.itemsize >= value.dtype.itemsize:
        return rounded
    generator = torch.Generator().manual_seed(seed)
    parts = (x.reshape(-1).split(ROUNDED_AT_ONCE) for x in (value, rounded))
    for exact, nearest in zip(*parts, strict=True):
        other, odds = _other_neighbour(exact, nearest)
        nearest.copy_(other.where(torch.rand(len(odds), generator=generator) < odds, nearest))
    return rounded


def is_fair_rounding(saved: Tensor, exact: Tensor) -> bool:
    """Whether each value is a neighbour of the exact one, and the far one as often as it should be.

    In half precision, this tells a small update from none, which logits cannot.
    """
    nearest = exact.to(saved.dtype)
    other, odds = _other_neighbour(exact, nearest)
    is_far, expected = saved != nearest, float(odds.nansum())
    is_likely = abs(int(is_far.sum()) - expected) <= 6 * expected**0.5 + 10
    return is_likely and bool((saved == other)[is_far].all())


def _other_neighbour(exact: Tensor, nearest: Tensor) -> tuple[Tensor, Tensor]:
    """The value on the other side of the exact one, and the odds of rounding to it."""
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(error, torch.inf).copysign(error).to(nearest.dtype))
    return other, error / (other.to(error.dtype) - nearest)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: tensor.numel() // READ_BACK | 1].clone()


def _write_shard(tensors: dict[str, Tensor], file: Path, folder: Path, *, is_changed: bool) -> Path:
    """The new version of `file`, as safetensors."""
    target = folder / file.name
    if file.suffix != ".safetensors":  # Tensors in a pickle may share their memory.
        target = folder / f"{file.stem.removeprefix('pytorch_')}.safetensors"
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    if is_changed or target.name != file.name:
        save_file(tensors, target, {"format": "pt"})
    else:
        shutil.copyfile(file, target)
    return target


class StoredWeights:
    """A checkpoint's tensors, under the names and in the layout that they have in a model.

    A *name* is the model's, and a *key* is the checkpoint's. transformers renames keys as it loads,
    and joins or splits some, such as each expert's matrices. Those that belong together form a
    *group*, which goes by its first name.
    """

    def __init__(self, files: list[Path], skeleton: PreTrainedModel) -> None:
        """`skeleton` is the model without weights, as on the meta device."""
        self._files = files
        self._skeleton = skeleton = deepcopy(skeleton)
        self._file_of: dict[str, Path] = {}
        self._headers: dict[str, Tensor] = {}  # each key's shape and dtype
        for file in files:
            for key, tensor in read_shard(file).items():
                self._file_of[key], self._headers[key] = file, tensor.to("meta")

        transforms = get_model_conversion_mapping(skeleton)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converters = {key: each for each in converters for key in each.source_patterns}
        state, prefix = skeleton.state_dict(keep_vars=True), skeleton.base_model_prefix
        self._groups: dict[str, dict[str, str | None]] = defaultdict(dict)  # key: its converter
        for key in sorted(self._headers, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name in state:
                self._groups[name][key] = pattern
            elif key in state:
                self._groups[key][key] = None
        # As after loading, so that revert_weight_conversion gives this checkpoint's layout.
        vars(skeleton)["_weight_conversions"] = [each for each in transforms if each.was_used()]
        self._names = {group: list(self._as_loaded(group, self._headers)) for group in self._groups}
        self._group_of = {name: group for group, names in self._names.items() for name in names}
        # Tied weights have several names, and only one of them need be stored.
        stored_as = {id(state[name]): name for name in self._group_of if name in state}
        self._stored_name = {name: stored_as.get(id(x)) for name, x in state.items()}

    def has(self, name: str) -> bool:
        """Whether this weight is stored as plain numbers: neither quantised nor missing."""
        group = self._group_of.get(self._stored_name[name] or "")
        keys = self._groups[group] if group else {}
        return bool(keys) and all(self._headers[key].dtype in PLAIN_DTYPES for key in keys)

    def read(self, name: str) -> Tensor:
        """A copy in fp32."""
        name = name if name in self._group_of else str(self._stored_name[name])
        keys = self._groups[group := self._group_of[name]]
        tensors: dict[str, Tensor] = {}
        for file in {self._file_of[key] for key in keys}:
            tensors |= read_shard(file)
        return self._as_loaded(group, tensors)[name].to(torch.float32, copy=True)

    def write(
        self,
        folder: Path,
        changed: Collection[str],
        value_of: Callable[[str], Tensor],
        *,
        untied: Collection[str] = (),
        dtype: torch.dtype | None = None,
    ) -> None:
        """The same shards, keys and dtypes, with new values for the `changed` names.

        Each new shard is read back, and compared with a sample of the exact values.

        Args:
            untied: Changed names that were tied, and now each need a tensor of their own.
            dtype: For the new values, in place of the dtypes that their keys have.
        """
        exact: dict[str, Tensor] = {}  # a sample of each new tensor, before it is rounded

        def rounded(value: Tensor, key: str, group: str) -> Tensor:
            exact[key] = _sample(value)
            # Tied weights that are stored twice must round alike.
            seed = self._stored_name[group] if len(self._groups[group]) == 1 else key
            like = dtype or self._headers.get(key, self._headers[min(self._groups[group])]).dtype
            return round_stochastically(value, like, zlib.crc32(str(seed).encode()))

        groups = {self._group_of[name] for name in changed if name in self._group_of}
        group_of_key = {key: group for group in groups for key in self._groups[group]}
        waiting: dict[str, Tensor] = {}  # A group's keys may lie in several shards.
        weight_map: dict[str, str] = {}
        total_size = 0
        for file in self._files:
            tensors = read_shard(file)
            keys = sorted(tensors.keys() & group_of_key.keys(), key=dot_natural_key)
            for key in keys:
                if key not in waiting:
                    group = group_of_key[key]
                    names = self._names[group]
                    values = {x: value_of(x) if x in changed else self.read(x) for x in names}
                    stored = self._as_stored(group, values)
                    waiting |= {k: rounded(value, k, group) for k, value in stored.items()}
                tensors[key] = waiting.pop(key)
            for name in set(untied) - self._group_of.keys():
                twin = str(self._stored_name[name])
                if min(self._groups[twin]) in tensors:
                    own = revert_weight_conversion(self._skeleton, {name: value_of(name)})
                    tensors |= {key: rounded(x, key, twin) for key, x in own.items()}
            target = _write_shard(tensors, file, folder, is_changed=bool(keys))
            weight_map |= dict.fromkeys(tensors, target.name)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
            tensors = read_shard(target)
            for key in tensors.keys() & exact.keys():
                if not is_fair_rounding(_sample(tensors[key]), exact.pop(key)):
                    raise ResultError(f"the saved {key} is not the trained one, beyond rounding")
        if set(weight_map.values()) != {SINGLE}:
            self._write_index(folder, weight_map, total_size)

    def _write_index(self, folder: Path, weight_map: dict[str, str], total_size: int) -> None:
        original = self._files[0].with_name(INDEX)
        same_size = total_size == sum(header.nbytes for header in self._headers.values())
        if original.exists() and same_size:
            shutil.copyfile(original, folder / INDEX)
        else:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            (folder / INDEX).write_text(json.dumps(index, indent=2))

    def _as_loaded(self, group: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A group's tensors by their names, from its tensors by their keys."""
        keys = self._groups[group]
        first, pattern = next(iter(keys.items()))
        if pattern is None:
            return {group: tensors[first]}
        converter: Any = deepcopy(self._converters[pattern])
        for key, pattern in keys.items():
            converter.add_tensor(group, key, pattern, tensors[key])
        values = converter.convert(group, model=self._skeleton, config=self._skeleton.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in values.items()}

    def _as_stored(self, group: str, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """The reverse. transformers may give other prefixes than the checkpoint has."""
        keys = self._groups[group]
        if not any(keys.values()):
            return dict.fromkeys(keys, values[group])
        reverted = revert_weight_conversion(self._skeleton, values)
        in_order = (reverted[key] for key in sorted(reverted, key=dot_natural_key))
        return dict(zip(keys, in_order, strict=True))
