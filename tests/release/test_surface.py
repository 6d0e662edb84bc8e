"""All that the last release documented is still offered. More may be added."""

from pathlib import Path

import pytest
import yaml

import hf_attn
from tests.helpers import model_pair, pack, random_samples
from tests.release import surface

RELEASED = yaml.safe_load((Path(__file__).parent / "491dc98/surface.yaml").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def test_released_names_are_still_exported():
    assert set(RELEASED["names"]) <= set(hf_attn.__all__)
    assert [name for name in hf_attn.__all__ if not hasattr(hf_attn, name)] == []


@pytest.mark.parametrize("name", sorted(RELEASED["members"].keys() - {"ForwardContext"}))
def test_released_classes_keep_their_members(name):
    cls = getattr(hf_attn, name)
    assert set(RELEASED["members"][name]) - {*dir(cls), *surface.members(cls)} == set()


def test_an_observed_forward_keeps_its_documented_attributes():
    model, _ = model_pair("llama")
    with hf_attn.observe(model) as forwards:
        model(**pack(random_samples([3, 2]), "position_ids"))
    documented = [*RELEASED["members"]["ForwardContext"], "memo"]
    assert [name for name in documented if not hasattr(forwards[0], name)] == []


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_released_calls_still_bind_the_same_way(name):
    function = hf_attn
    for part in name.split("."):
        function = getattr(function, part)
    released, current = RELEASED["signatures"][name], surface.parameters(function)

    def of_kinds(parameters, kinds):
        return [parameter for parameter, (kind, _) in parameters.items() if kind in kinds]

    if name != "PackedTrainingArguments":  # whose first places belong to transformers
        positional = of_kinds(released, POSITIONAL)
        assert of_kinds(current, POSITIONAL)[: len(positional)] == positional
    for parameter, (kind, default) in released.items():
        if kind not in VARIADIC:
            assert parameter in current
            assert default in (None, current[parameter][1]), f"{parameter} has another default"
    required = {
        key for key, (kind, default) in current.items() if not default and kind not in VARIADIC
    }
    assert required <= released.keys()


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_and_their_choices_are_still_taken(command):
    current = surface.flags(command)
    for flag, choices in RELEASED["flags"][command].items():
        assert flag in current
        assert current[flag] is None or set(choices) <= set(current[flag]), flag


def test_released_recipes_exist_and_their_keys_are_still_flags():
    assert RELEASED["recipes"].keys() <= surface.recipes().keys()
    known = surface.STOCK_SETTINGS | {flag.removeprefix("--") for flag in surface.flags("train")}
    assert {key for keys in RELEASED["recipes"].values() for key in keys} <= known
