import pytest
from transformers import AutoConfig

import hf_attn
from hf_attn.checks.oracle import FLAG_CASES, PATCH_CASES, SHARING_CASES
from hf_attn.checks.tiny import random_model
from hf_attn.cli import check
from hf_attn.cli.main import main
from hf_attn.errors import UnsupportedError
from tests.helpers import tiny_config


@pytest.mark.parametrize("flags", [[], ["--tiny"]])
def test_check_passes_us_and_fails_stock_sdpa(flags, model_folder, capsys):
    assert main(["check", model_folder, *flags]) == 0
    assert (
        capsys.readouterr().out.count("exact")
        == len(FLAG_CASES) + len(PATCH_CASES | SHARING_CASES) + 1
    )
    assert main(["check", model_folder, *flags, "--attn", "sdpa"]) == 1
    (wrong,) = [line for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert "cache on" in wrong


def test_check_shrinks_a_70b_model_of_which_only_the_configuration_is_there(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = AutoConfig.for_model("llama", num_attention_heads=64, num_key_value_heads=8, **sizes)
    config.save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--tiny"]) == 0


def test_check_does_not_pass_a_backend_that_cannot_run(model_folder, monkeypatch):
    monkeypatch.setenv("HF_ATTN_BACKEND", "xformers")
    assert main(["check", model_folder]) == 1


def test_check_fails_a_patch_that_is_wrong_only_in_training(model_folder, monkeypatch, capsys):
    def leaky_patch(model):
        model.model.norm.register_forward_hook(
            lambda norm, _, hidden: hidden + hidden.roll(1, 1) if norm.training else hidden
        )
        return hf_attn.patch(model)

    monkeypatch.setattr(check, "patch", leaky_patch)
    assert main(["check", model_folder]) == 1
    flag, patch = capsys.readouterr().out.split("hf_attn.patch(model)")
    assert (flag.count("WRONG"), patch.count("WRONG")) == (0, len(PATCH_CASES | SHARING_CASES))


@pytest.mark.parametrize(("error", "status"), [(UnsupportedError, 0), (ValueError, 1)])
def test_only_an_unsupported_error_counts_as_a_refusal(error, status, model_folder, monkeypatch):
    def refuse(model):
        raise error("not this model")

    monkeypatch.setattr(check, "patch", refuse)
    assert main(["check", model_folder]) == status


def test_check_compares_a_model_with_dropout_in_training_mode(tmp_path, capsys):
    config = tiny_config("gpt2", attn_pdrop=0.5, resid_pdrop=0.5)
    random_model(config, "eager").save_pretrained(tmp_path)
    assert main(["check", str(tmp_path)]) == 0
    assert "in training mode" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check {empty}", "cannot load the model"),
        ("check {model} --device nowhere", "--device nowhere"),
        ("check {unweighted}", "does not run in stock transformers"),
        ("bench planner --model {empty}", "cannot load the model"),
    ],
)
def test_a_mistake_gets_a_short_message(command, message, model_folder, tmp_path, capsys):
    tiny_config("llama").save_pretrained(tmp_path / "unweighted")
    places = {"empty": tmp_path, "model": model_folder, "unweighted": tmp_path / "unweighted"}
    assert main(command.format(**places).split()) == 2
    assert message in capsys.readouterr().err
