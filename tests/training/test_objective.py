import types

import datasets
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers.modeling_outputs import CausalLMOutputWithPast

import hf_attn
from hf_attn import PackedTrainer
from hf_attn.checks.tiny import random_model
from hf_attn.loss import chunked
from hf_attn.planning.passes import Pass
from hf_attn.planning.step import plan_step
from hf_attn.training import step_source
from hf_attn.training.objectives.base import Loss, Objective
from hf_attn.training.objectives.tokens import TokenAccuracy
from tests.helpers import tiny_config
from tests.parallel.steps import one_step
from tests.short_runs import arguments, assert_same_weights, dataset, load, mean_loss, weights
from tests.training.test_trainer import ONE_STEP, after_one_step

KEPT = {"keep_columns": ["advantage", "old"]}


def scored_rows():
    """Plain text, with a number for each row and one for each token."""
    return [
        {
            "input_ids": row["input_ids"],
            "advantage": n - 6.5,
            "old": [-x / 20 for x in row["input_ids"]],
        }
        for n, row in enumerate(dataset())
    ]


def clipped(logprobs, columns):
    return -(logprobs - columns["old"]).exp().clamp(max=1.2) * columns["advantage"]


def own_loss_alone(eager, rows):
    losses = []
    for row in rows:
        ids, old = torch.tensor(row["input_ids"]), torch.tensor(row["old"])
        logprobs = -F.cross_entropy(eager(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(clipped(logprobs, {"old": old[1:], "advantage": row["advantage"]}))
    return torch.cat(losses).mean()


def cut(rows, starts):
    return [
        row | {name: row[name][start : start + 10] for name in ("input_ids", "old")}
        for row in rows
        for start in starts(len(row["input_ids"]))
    ]


@pytest.mark.filterwarnings("ignore:.*tokens are lost")
@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("layout", "trained_on"),
    [
        ({"share_prefixes": True}, scored_rows()),
        ({"max_length": 10, "overlong": "truncate"}, cut(scored_rows(), lambda _: [0])),
        ({"max_length": 10, "overlong": "split"}, cut(scored_rows(), lambda n: range(0, n - 1, 9))),
    ],
)
def test_a_token_loss_is_a_mean_over_the_steps_targets(
    kind, layout, trained_on, model_folder, tmp_path
):
    eager = load(model_folder, attn_implementation="eager")
    (loss := own_loss_alone(eager, trained_on)).backward()
    torch.optim.SGD(eager.parameters(), 0.1).step()
    args, rows = arguments(tmp_path, **ONE_STEP, **KEPT, **layout), kind(scored_rows())
    trainer = PackedTrainer(load(model_folder), args, None, rows, token_loss=clipped)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    trainer.train()
    assert_same_weights(weights(trainer.model), weights(eager))


def test_a_loop_of_ones_own_gets_kept_columns(model_folder):
    model, rows, total = hf_attn.patch(load(model_folder)), scored_rows(), 0
    sizes = {"tokens_per_step": 999, "max_tokens": 30}
    (step,) = hf_attn.PackedLoader(rows, model, Accelerator(cpu=True), **sizes, **KEPT)
    for batch, weight in step.accumulate(model):
        losses = clipped(hf_attn.token_logprobs(model, batch), batch)
        total += losses[batch["labels"] != -100].mean().item() * weight
    assert total == pytest.approx(own_loss_alone(load(model_folder), rows).item(), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        (KEPT, {"token_loss": lambda logprobs, _: -logprobs.mean()}, "a loss for each token"),
        (KEPT, {"token_loss": "weighted"}, "must be a function"),
        (KEPT, {"token_loss": clipped, "compute_loss_func": min}, "leave out compute_loss_func"),
        (KEPT, {}, "no loss reads keep_columns"),
        ({"keep_columns": ["weight"]}, {"token_loss": clipped}, "row 0 has no value for 'weight'"),
    ],
)
def test_mistakes_with_a_token_loss_are_named(settings, given, message, model_folder, tmp_path):
    model, args = load(model_folder), arguments(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        PackedTrainer(model, args, None, scored_rows(), **given).train()


@pytest.mark.parametrize("family", ["llama", "gemma2", "jamba"])
def test_token_accuracy(family, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_ROWS", 4)
    model, eager = (random_model(tiny_config(family), "eager") for _ in "ab")
    rows, hits = dataset(), []
    for row in rows:  # Half the targets become the model's first guess.
        guesses = eager(torch.tensor([row["input_ids"]])).logits[0].argmax(-1).tolist()
        for place, label in enumerate(row["labels"][1:]):
            if label != -100:
                row["labels"][place + 1] = guesses[place] if place % 2 else label
                hits.append(row["labels"][place + 1] == guesses[place])
    held = []
    model.lm_head.register_forward_hook(lambda _, __, logits: held.append(logits[..., 0].numel()))
    metrics = PackedTrainer(model, arguments(tmp_path), objective=TokenAccuracy()).evaluate(rows)
    assert metrics["eval_token_accuracy"] == pytest.approx(sum(hits) / len(hits))
    assert metrics["eval_loss"] == pytest.approx(mean_loss(eager, rows).item(), rel=1e-5)
    assert max(held) <= 4 or family == "jamba"  # whose loss is its own


@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens_stand_before_each_sample(method, model_folder, tmp_path):
    def build():
        torch.manual_seed(0)
        config = method(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return get_peft_model(load(model_folder, attn_implementation="eager"), config)

    eager, rows = build(), dataset(5)

    def alone(ids):
        return types.SimpleNamespace(logits=eager(ids).logits[:, -ids.shape[1] :])

    trainer = PackedTrainer(build(), arguments(tmp_path, **ONE_STEP, max_tokens=99), None, rows)
    predicted, ids = trainer.predict(rows), torch.tensor([rows[0]["input_ids"]])
    torch.testing.assert_close(
        torch.tensor(predicted.predictions[:1, : ids.shape[1]]), alone(ids).logits
    )
    (loss := mean_loss(alone, rows)).backward()
    assert predicted.metrics["test_loss"] == pytest.approx(loss.item())
    torch.optim.SGD(eager.parameters(), 0.1).step()
    trainer.train()
    assert_same_weights(weights(trainer.model), weights(eager))


@pytest.mark.parametrize("divides_by", ["the count that it is given", "its own count"])
def test_a_forward_that_someone_else_bound_keeps_its_loss(divides_by, train, model_folder):
    def doubled(self, input_ids, labels, logits_to_keep=0, num_items_in_batch=None, **others):
        logits = self.lm_head(self.model(input_ids, **others)[0][0, -logits_to_keep:])
        total = F.cross_entropy(logits[:-1], labels[0, 1:], reduction="sum")
        count = (labels != -100).sum() if divides_by == "its own count" else num_items_in_batch
        return CausalLMOutputWithPast(loss=2 * total / count)

    model = load(model_folder)
    model.forward = types.MethodType(doubled, model)
    trainer = train(model=model, **ONE_STEP | {"learning_rate": 0.05})
    assert_same_weights(weights(trainer.model), after_one_step(load(model_folder), dataset())[0])


def shifting_by_hand(self, input_ids, labels, **others):
    logits = self.lm_head(self.model(input_ids, **others)[0][0])
    return CausalLMOutputWithPast(loss=F.cross_entropy(logits[:-1], labels[0, 1:]))


@pytest.mark.filterwarnings("ignore:.*keeps its own loss")
@pytest.mark.parametrize("replaced", ["forward", "loss_function"])
def test_someone_elses_loss_gets_whole_samples_of_a_large_tree(replaced, train, model_folder):
    rows = [{"input_ids": (ids := [*range(3, 33), n, n, n]), "labels": ids} for n in range(40, 46)]
    model = load(model_folder)
    if replaced == "forward":
        model.forward = types.MethodType(shifting_by_hand, model)
    else:
        model.loss_function = lambda logits, labels, num_items_in_batch, **_: (
            F.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum") / num_items_in_batch
        )
    train(rows, model, **ONE_STEP, share_prefixes=True, max_tokens=36)
    assert_same_weights(weights(model), after_one_step(load(model_folder), rows)[0])


def test_a_forward_that_drops_the_boundaries_is_refused(train, model_folder):
    model = load(model_folder)
    model.forward = lambda input_ids, labels, **_: shifting_by_hand(model, input_ids, labels)
    with pytest.raises(ValueError, match="did not pass the pack's boundaries on"):
        train(model=model)


def test_an_idle_pass_counts_for_nothing_in_an_objective_that_knows_none(model_folder, monkeypatch):
    class Plain(Objective):
        def loss(self, model, batch):
            total = -hf_attn.token_logprobs(model, batch.inputs).sum()
            return Loss(total, {"again": total})

    monkeypatch.setattr(step_source, "plan_step", lambda *x: [[*plan_step(*x)[0], Pass()]])
    rows, model = dataset(), load(model_folder)
    trainer, _ = one_step(model, rows, {"learning_rate": 0.1}, objective=Plain())
    expected, loss = after_one_step(load(model_folder), rows)
    assert_same_weights(weights(model), expected)
    assert trainer.state.log_history[0]["again"] == pytest.approx(loss)
