"""`train_on="each_turn"`: each reply in its own context, and the history computed once."""

import pytest

from hf_attn import load_samples
from tests.data.support import QWEN3, chat, runs, styled
from tests.short_runs import load

pytestmark = pytest.mark.filterwarnings("error:.*first. :UserWarning")


def reasoning_chat(name, turns):
    messages = chat(*(f"{name}{n}" for n in range(2 * turns)))
    return [m | {"reasoning_content": "hm"} if n % 2 else m for n, m in enumerate(messages)]


def test_each_learnt_reply_is_a_sample_of_its_records_group(jsonl, tokenizer):
    tokenizer, messages = styled(tokenizer, QWEN3), reasoning_chat("a", 3)
    messages[3]["loss"] = False
    rows = load_samples(
        jsonl({"messages": messages}, {"text": "b"}), tokenizer, train_on="each_turn"
    )
    assert rows[:]["turn_group"] == [0, 0, 1]
    for row, n in zip(rows, (1, 5), strict=False):
        assert row["input_ids"] == tokenizer.apply_chat_template(messages[: n + 1])["input_ids"]
        assert runs(row["labels"], tokenizer) == [f"<think>\nhm\n</think>\n\na{n}<|im_end|>"]


def test_an_epoch_computes_each_conversations_history_once(jsonl, tokenizer, model_folder, train):
    path = jsonl(*({"messages": reasoning_chat(name, 8)} for name in "abc"))
    rows = load_samples(path, styled(tokenizer, QWEN3), train_on="each_turn")
    prefixes = {
        (row["turn_group"], *row["input_ids"][: end + 1])
        for row in rows
        for end in range(len(row["input_ids"]))
    }
    model, computed = load(model_folder), []
    mlp = model.model.layers[0].mlp
    mlp.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].shape[:-1].numel()))
    settings = {"tokens_per_step": 1000, "max_tokens": 1024, "max_length": 512, "max_steps": -1}
    train(rows, model, share_prefixes=True, num_train_epochs=1, **settings)
    assert 0.9 * len(prefixes) <= sum(computed) <= 1.1 * len(prefixes)
