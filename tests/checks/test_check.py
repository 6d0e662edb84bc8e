import pytest
from transformers import AutoConfig

from hf_attn.cli.main import main


@pytest.mark.parametrize("flags", [[], ["--tiny"]])
def test_check_passes_us_and_fails_stock_sdpa(flags, model_folder, capsys):
    assert main(["check", model_folder, *flags]) == 0
    assert capsys.readouterr().out.count("exact") == 5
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
