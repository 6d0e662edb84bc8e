"""Packs with images give what each chat gives alone, through the stock processor and model."""

import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator

from hf_attn import (
    PackedLoader,
    PackedTrainer,
    PackedTrainingArguments,
    PackingCollator,
    load_samples,
    multimodal_position_ids,
    patch,
)
from hf_attn.errors import UnsupportedError
from hf_attn.models.parts import vision_tower
from hf_attn.packing import pixels
from hf_attn.planning.cost import Budget
from hf_attn.planning.epoch import StepSize
from hf_attn.planning.passes import Rules
from hf_attn.planning.step import plan_step
from hf_attn.training.dataset import IndexedData
from hf_attn.training.rows import RowReader
from tests.helpers import assert_same, assert_same_gradients, model_pair, tensor_sizes
from tests.images.support import (
    CHATS,
    FAMILIES,
    alone,
    assert_stepped,
    chat,
    checkpoint,
    eager,
    labels_alone,
    load,
    logits_alone,
    loss_alone,
    processor_of,
    write,
)

pytestmark = pytest.mark.filterwarnings("error:hf_attn")
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
ONE_STEP |= {"tokens_per_step": 10**5, "save_strategy": "no", "disable_tqdm": True}


def rows_of(folder, chats, family="idefics3"):
    return load_samples(write(folder, chats), processor_of(family))


def positioned(model, rows, family):
    if not family.startswith("qwen"):
        return list(rows)
    return [{**row, "position_ids": multimodal_position_ids(model, row)} for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pack_has_the_logits_and_gradients_of_each_chat_alone(family, tmp_path):
    model, stock = patch(load(checkpoint(family))), eager(checkpoint(family))
    processor = processor_of(family)
    rows = positioned(model, rows_of(tmp_path, CHATS, family), family)
    labels = torch.cat([labels_alone(processor, messages) for messages in CHATS])
    expected = logits_alone(stock, processor, CHATS)
    F.cross_entropy(expected[:-1], labels[1:]).backward()
    for share in (False, True):
        batch = PackingCollator(share_prefixes=share)(rows)
        assert torch.equal(batch["labels"][0], labels)
        assert_same(model.eval()(**batch, use_cache=False).logits[0], expected)
        model.zero_grad()
        output = model.train()(**batch)
        assert not isinstance(output.logits, torch.Tensor)  # The loss is fused.
        output.loss.backward()
        assert_same_gradients(model, stock)

    processed = positioned(model, [alone(processor, messages) for messages in CHATS], family)
    assert_same(model.eval()(**PackingCollator()(processed), use_cache=False).logits[0], expected)


@pytest.mark.parametrize("seed", range(len(FAMILIES)), ids=FAMILIES)
def test_a_step_on_random_chats_is_exact_in_small_forwards(seed, tmp_path):
    rng, family = random.Random(seed), FAMILIES[seed]

    def question():
        return "".join(rng.choices(["{a}", "{a}", "{b}", "{c}", "Why", "?" * 30], k=2))

    chats = [chat(question(), rng.choice(["Yes.", "No."])) for _ in range(7)]
    chats.append(chat("?" * 200, "Long text is still cut."))
    model, stock = load(checkpoint(family)), eager(checkpoint(family))
    layout = {"max_tokens": rng.choice([40, 150]), "share_prefixes": seed % 4 != 3}
    args = PackedTrainingArguments(tmp_path, **ONE_STEP, **layout, gradient_checkpointing=seed < 3)
    PackedTrainer(model, args, train_dataset=rows_of(tmp_path, chats, family)).train()
    loss_alone(stock, processor_of(family), chats).backward()
    assert_stepped(model.state_dict(), stock)


def test_gemmas_images_need_no_mask_over_the_pack(tmp_path):
    model = patch(load(checkpoint("gemma3"))).train()
    batch = PackingCollator()(list(rows_of(tmp_path, CHATS[:2], "gemma3")) * 16)
    with tensor_sizes() as sizes:
        model(**batch).loss.backward()
    assert max(sizes) < batch["input_ids"].numel() ** 2 / 4


def test_mistrals_tower_attends_to_one_image_at_a_time(tmp_path):
    model, seen = patch(load(checkpoint("mistral3"))).train(), []
    layers = vision_tower(model).transformer
    layers.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
    model(**PackingCollator()(list(rows_of(tmp_path, CHATS[4:5], "mistral3"))))
    assert seen == [48, 32, 16]


def test_an_image_passes_a_frozen_tower_once_and_without_gradients(tmp_path):
    chats = [chat(f"{{{name}}}{n}?", f"{n}.") for n in range(5) for name in "ab"]
    model, seen = load(checkpoint("gemma3")), []
    vision_tower(model).requires_grad_(False)
    vision_tower(model).register_forward_hook(lambda *call: seen.append(call[2][0]))
    settings = ONE_STEP | {"max_steps": 2, "tokens_per_step": None, "gradient_checkpointing": True}
    args = PackedTrainingArguments(
        tmp_path, **settings, per_device_train_batch_size=5, share_prefixes=True
    )
    PackedTrainer(model, args, train_dataset=rows_of(tmp_path, chats, "gemma3")).train()
    assert [(len(states), states.requires_grad) for states in seen] == [(1, False)] * 2


def test_an_image_that_all_rows_have_does_not_make_them_one_step(tmp_path):
    rows = rows_of(tmp_path, [chat(f"{{d}}{n}?", "Yes.") for n in range(32)])
    data = IndexedData(rows, RowReader(max_length=None, overlong="error", vocabulary=384))
    assert list(map(len, data.plan(StepSize(tokens=None, samples=8), seed=0))) == [8] * 4


def test_the_next_steps_images_are_decoded_while_this_one_runs(tmp_path, monkeypatch):
    decoded, decode = threading.Semaphore(0), pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda *given: (decoded.release(), decode(*given))[1])
    rows, model = rows_of(tmp_path, CHATS[:2]), patch(load(checkpoint()))
    steps = iter(PackedLoader(rows, model, Accelerator(), samples_per_step=1))
    next(steps)
    assert decoded.acquire(timeout=60) and decoded.acquire(timeout=60)
    next(steps)
    assert not decoded.acquire(blocking=False)


@pytest.mark.parametrize("share", [False, True])
def test_ranks_are_balanced_on_the_towers_cost(share, tmp_path):
    chats = [chat("{a}", "1"), chat("{b}", "2"), chat("?" * 99, "3"), chat("!" * 99, "4")]
    reader = RowReader(max_length=None, overlong="error", vocabulary=384)
    data = IndexedData(rows_of(tmp_path, chats), reader)
    batch = next(data.batches(StepSize(tokens=None, samples=4), None, 0))

    def images_by_rank(tower):
        budget = Budget(ranks=3, max_tokens=999, tower=tower)
        plan = plan_step(batch, budget, Rules(share_prefixes=share))
        return [sum(np.less(one.examples, 2).sum() for one in passes) for passes in plan]

    assert (max(images_by_rank(0)), max(images_by_rank(1))) == (2, 1)


def test_truncation_keeps_an_image_whole_or_not_at_all(tmp_path):
    processor, chats = (
        processor_of(),
        [chat("{a}", "Both.", "And {c}", "No."), chat("{a}", "Both.")],
    )
    limit = alone(processor, chats[1]).input_ids.shape[1] + 15  # inside the second image
    args = PackedTrainingArguments(tmp_path, **ONE_STEP, max_length=limit, overlong="truncate")
    with pytest.warns(UserWarning, match="1 truncated"):
        metrics = PackedTrainer(load(checkpoint()), args).evaluate(rows_of(tmp_path, chats[:1]))
    expected = loss_alone(eager(checkpoint()), processor, chats[1:])
    assert metrics["eval_loss"] == pytest.approx(expected.item(), 1e-5)


def test_what_would_lose_an_image_is_refused(tmp_path):
    rows = rows_of(tmp_path, CHATS[:1])
    with pytest.raises(ValueError, match="cut or padded"):
        PackingCollator()([{**rows[0], "input_ids": rows[0]["input_ids"][:12], "labels": None}])
    model = patch(model_pair("llama", vocab_size=384, max_position_embeddings=256)[0])
    with pytest.raises(UnsupportedError, match="no vision tower"):
        next(iter(PackedLoader(rows, model, Accelerator(), samples_per_step=1)))
    (tmp_path / "a.png").write_bytes((tmp_path / "b.png").read_bytes())
    with pytest.raises(ValueError, match=r"a\.png has changed"):
        PackingCollator()(list(rows))
