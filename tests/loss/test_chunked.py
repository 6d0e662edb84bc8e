"""The chunked loss against cross-entropy on whole logits, in float64."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from hf_attn.loss import chunked
from hf_attn.loss.chunked import IGNORE_INDEX, Logits, summed_loss, token_losses
from tests.helpers import assert_same, tensor_sizes

VOCABULARY, WIDTH = 50, 16
HEADS = {
    "plain": lambda layer: layer,
    "bare forward": lambda layer: layer.forward,
    "wrapped": nn.Sequential,
}


@pytest.fixture(autouse=True)
def chunks_of_seven(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_ROWS", 7)
    torch.compiler.reset()


def inputs(rows):
    targets = torch.randint(VOCABULARY, (rows,)).masked_fill(torch.rand(rows) < 0.3, IGNORE_INDEX)
    return torch.randn(rows, WIDTH, requires_grad=True), targets


def whole(layer, hidden, targets, logits):
    scores = F.linear(hidden.double(), *(x.double() for x in layer.parameters())) * logits.scale
    if logits.softcap is not None:
        scores = (scores / logits.softcap).tanh() * logits.softcap
    return F.cross_entropy(scores, targets, reduction="none")


def assert_same_with_gradients(ours, theirs, leaves):
    upstream = torch.randn(ours.shape)
    leaves = [x for x in leaves if x.requires_grad]
    results = (
        (x, *(torch.autograd.grad((x * upstream).sum(), leaves) if leaves else ()))
        for x in (ours, theirs)
    )
    for got, wanted in zip(*results, strict=True):
        torch.testing.assert_close(got.double(), wanted.double(), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("seed", range(120))
def test_losses_and_gradients_equal_those_of_whole_logits(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layer = nn.Linear(WIDTH, VOCABULARY, bias=rng.random() < 0.5)
    hidden, targets = inputs(rng.choice([0, 1, 7, 30]))
    leaves = [x.requires_grad_(rng.random() < 0.7) for x in (hidden, *layer.parameters())]
    logits = Logits(
        vocabulary=VOCABULARY, scale=rng.choice([1.0, 3.0]), softcap=rng.choice([None, 2.0])
    )
    head, expected = rng.choice([*HEADS.values()])(layer), whole(layer, hidden, targets, logits)
    if seed % 2:
        ours, expected = summed_loss(head, hidden, targets, logits), expected.sum()
    else:
        ours = token_losses(head, hidden, targets, logits)
    assert ours.dtype == torch.float32
    assert_same_with_gradients(ours, expected, leaves)


def test_a_very_unlikely_target_has_a_finite_loss():
    layer, (hidden, targets) = nn.Linear(WIDTH, VOCABULARY), inputs(9)
    logits = Logits(vocabulary=VOCABULARY, scale=1000.0)
    losses = token_losses(layer, hidden, targets, logits)
    assert losses.max() > 200
    assert_same(losses, whole(layer, hidden, targets, logits), 1e-5)


def test_a_second_backward_gives_the_same_gradient():
    layer, (hidden, targets) = nn.Linear(WIDTH, VOCABULARY), inputs(9)
    loss = summed_loss(layer, hidden, targets, Logits(vocabulary=VOCABULARY)) * 3
    first, second = (torch.autograd.grad(loss, layer.weight, retain_graph=True) for _ in range(2))
    assert torch.equal(first[0], second[0])


@pytest.mark.parametrize("loss", [summed_loss, token_losses])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bf16"])
@pytest.mark.parametrize("kind", HEADS)
def test_a_trained_heads_gradient_is_as_precise_as_stocks(kind, weights, loss):
    layer = nn.Linear(WIDTH, VOCABULARY, bias=False).bfloat16().to(weights)
    hidden = (torch.randn(2000, WIDTH) + 1).bfloat16().to(weights)
    targets = torch.multinomial(1 / torch.arange(1.0, VOCABULARY + 1), len(hidden), True)
    logits, exact = Logits(vocabulary=VOCABULARY), copy.deepcopy(layer).double()
    (wanted,) = torch.autograd.grad(whole(exact, hidden, targets, logits).sum(), exact.weight)
    with torch.autocast("cpu", torch.bfloat16):
        ours = loss(HEADS[kind](layer), hidden, targets, logits).sum()
        stock = F.cross_entropy(layer(hidden).float(), targets, reduction="sum")
    errors = [(torch.autograd.grad(x, layer.weight)[0] - wanted).norm() for x in (ours, stock)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("kind", HEADS)
def test_no_tensor_is_as_large_as_the_logits(kind):
    head, (hidden, targets) = HEADS[kind](nn.Linear(WIDTH, VOCABULARY)), inputs(100)
    with tensor_sizes() as sizes:
        summed_loss(head, hidden, targets, Logits(vocabulary=VOCABULARY, softcap=2.0)).backward()
    assert max(sizes) == hidden.numel()


@pytest.mark.parametrize(
    ("kind", "loss"), [("plain", summed_loss), ("plain", token_losses), ("wrapped", token_losses)]
)
def test_a_new_number_of_targets_is_no_new_graph(kind, loss):
    layer, counter = nn.Linear(WIDTH, VOCABULARY), CompileCounterWithBackend("aot_eager")
    head, logits = HEADS[kind](layer), Logits(vocabulary=VOCABULARY, scale=2.0, softcap=5.0)
    compiled = torch.compile(lambda *a: loss(head, *a, logits), fullgraph=True, backend=counter)
    for rows in (20, 3, 64, 101):
        hidden, targets = inputs(rows)
        for tensor in (hidden, targets):
            torch._dynamo.mark_dynamic(tensor, 0)
        ours, expected = compiled(hidden, targets), whole(layer, hidden, targets, logits)
        expected = expected if ours.ndim else expected.sum()
        assert_same_with_gradients(ours, expected, [hidden, *layer.parameters()])
    assert counter.frame_count == 1


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_softmax_for_inductor_equals_the_uncompiled_one(softcap):
    scores, bias, labels = torch.randn(5, 9), torch.randn(9), torch.randint(9, (5, 1))
    arguments = bias, labels, 3.0, softcap, torch.float32, True
    results = (
        way(scores.clone(), *arguments)
        for way in (chunked._softmax_for_inductor, chunked._softmax_in_place)
    )
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs, 1e-5)


def test_the_softmax_runs_uncompiled_with_a_warning_if_compiling_fails(monkeypatch):
    def fail(graph, inputs):
        raise OSError("no compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=fail))
    scores, labels = torch.randn(5, 9), torch.randint(9, (5, 1))
    expected = F.cross_entropy(scores, labels[:, 0], reduction="none")
    with pytest.warns(UserWarning, match="(?s)runs uncompiled.*no compiler"):
        losses, _ = chunked._CompiledSoftmax()(scores, None, labels, 1.0, None, scores.dtype, True)
    assert_same(losses, expected, 1e-5)
