"""The live audit on scripts as people write them."""

import gc
import math
from functools import partial

import pytest
import tiny
import torch
from live_loops import UNEVEN, VOCABULARY, Own, batches_of, token_losses, train
from test_live import audited, elsewhere, imported, records_of  # noqa: F401
from torch import nn
from torch.nn import functional

import isograd
from isograd import InputError

SIZES = UNEVEN[:3]
TOKENS = 47


class Nano(nn.Module):
    """It takes shifted targets, and computes its own loss, through a head that is tied to its table."""

    def __init__(self, head="module"):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.wpe = nn.Embedding(VOCABULARY, 12), nn.Embedding(128, 12)
        self.block, self.ln_f = nn.Linear(12, 12), nn.LayerNorm(12)
        self.lm_head, self.head = nn.Linear(12, VOCABULARY, bias=False), head
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets):
        x = self.wte(idx) + self.wpe(torch.arange(idx.shape[1]))
        x = self.ln_f(x + self.block(x.cumsum(1)))
        if self.head == "scored only":
            x, targets = x[targets != -100], targets[targets != -100]
        logits = functional.linear(x, self.wte.weight) if "linear" in self.head else self.lm_head(x)
        logits = logits.view(-1, VOCABULARY)
        loss = functional.cross_entropy(logits, targets.flatten(), reduction="sum")
        return loss if self.head == "linear, no logits" else (logits, loss)


def nano_loss(model, batch, padding=0):
    x = functional.pad(batch["input_ids"][:, :-1], (0, padding))
    output = model(x, functional.pad(batch["labels"][:, 1:], (0, padding), value=-100))
    return output[1] if isinstance(output, tuple) else output


def summed(model, batch, **options):
    return token_losses(model, batch, **options).sum()


def loop(is_right=True, build=Own, loss=summed, sizes=SIZES, before=None, between=None, after=None):
    """`loss` is a sum over tokens. The others get the model: before the step, after each micro-batch, and after all."""
    model, batches = build(), batches_of(sizes)
    optimizer = torch.optim.SGD(model.parameters())
    if before:
        before(model)
    for batch, own in zip(batches, sizes, strict=True):
        (loss(model, batch) / (sum(map(sum, sizes)) if is_right else sum(own) * len(sizes))).backward()
        if between:
            between(model)
    if after:
        after(model)
    optimizer.step()
    torch.save(model.state_dict(), "trained.pt")


def left_padded(model, batch):
    shifts = (batch["attention_mask"] == 0).sum(1).tolist()
    batch = {name: torch.stack(list(map(torch.roll, rows, shifts))) for name, rows in batch.items()}
    return summed(model, batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)})


def gathered(model, batch):
    logprobs = model(**batch)[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    return -(logprobs * (batch["labels"][:, 1:] != -100)).sum()


class GivesLogprobs(Own):
    """With so many tokens, the gradient there is close to that at logits under a high temperature."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(2000, 12), nn.Linear(12, 2000)

    def forward(self, **batch):
        return super().forward(**batch).mul(4).log_softmax(-1)


def from_logprobs(model, batch):
    return functional.nll_loss(model(**batch)[:, :-1].transpose(1, 2).float(), batch["labels"][:, 1:], reduction="sum")


def confident(dtype=torch.float32):
    """It has learnt the first of each micro-batch's sequences by heart."""
    model = Own()
    weights = list(model.parameters())
    for _ in range(60):
        loss = sum(token_losses(model, batch)[0].sum() for batch in batches_of(SIZES))
        for weight, grad in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data -= 0.02 * grad.sign()
    return model.to(dtype)


def evaluate(model):
    """With a reference, and then without no_grad."""
    with torch.no_grad():
        token_losses(Own(), batches_of([[4]])[0])
    token_losses(model.eval(), batches_of([[4]])[0]).mean().item()
    model.train()


HABITS = {
    **{
        f"nanoGPT, {head}": {"build": partial(Nano, head), "loss": nano_loss}
        for head in ("module", "linear", "linear, no logits", "scored only")
    },
    "mostly padding": {"build": Nano, "loss": partial(nano_loss, padding=100)},
    "frozen garbage collector": {"build": Nano, "loss": nano_loss, "before": lambda _: gc.freeze()},
    "left padding": {"build": partial(tiny.model, vocab_size=VOCABULARY), "loss": left_padded},
    "log_softmax and gather": {"loss": gathered},
    "log-probabilities in bfloat16": {"build": lambda: GivesLogprobs().bfloat16(), "loss": from_logprobs},
    "evaluation": {"before": evaluate},
    "logs the norm": {"between": lambda model: nn.utils.clip_grad_norm_(model.parameters(), math.inf)},
}


@pytest.mark.slow
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_changes_no_verdict(habit):
    report = audited(partial(loop, **HABITS[habit]))
    assert (report.verdict, report.aggregation) == ("clean", "token_mean")
    assert report.weights[0].input == "[3, 11] [17, 6] [2, 8]"
    assert audited(partial(loop, False, **HABITS[habit])).faults == ["mean_of_means"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_confident_model(dtype):
    model = confident(dtype)
    assert token_losses(model, batches_of(SIZES)[0])[0].max() < 1e-3
    assert audited(partial(loop, build=lambda: model)).verdict == "clean"
    assert audited(partial(loop, False, lambda: model)).faults == ["mean_of_means"]


def test_positions_of_the_next_pass_are_not_taken_for_a_hidden_state():
    def script():
        model = Own()
        batches = batches_of([[3, 9], [20, 7]])  # 2 * 11 tokens, and then 22 positions
        (sum(summed(model, batch) for batch in batches) / 39).backward()
        torch.optim.SGD(model.parameters()).step()

    assert audited(script).verdict == "clean"


def test_labelled_tokens_with_a_reward_of_0_are_not_accused():
    def loss(model, batch):
        rewards = torch.tensor([1.0, 0.0])
        return token_losses(model, batch).sum(1) @ rewards

    assert audited(partial(loop, loss=loss)).verdict == "inconclusive"


def test_an_evaluation_is_no_lost_micro_batch():
    def halved(model, batch):
        return 0.43 * summed(model, batch)

    assert audited(partial(loop, loss=halved, before=evaluate)).open_questions == ["the gradient's scale"]


@pytest.mark.parametrize("limit", [0.25, 0.12])
def test_clipping_by_hand_is_not_accused(limit):
    def clip(model):
        norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        assert norm > limit
        for weight in model.parameters():
            weight.grad *= limit / norm

    assert audited(partial(loop, after=clip), declared="token_mean").open_questions == ["the gradient's scale"]


def test_label_smoothing_on_an_untrained_model_is_not_accused():
    def untrained():
        model = Own()
        for weight in model.head.parameters():
            weight.data *= 0.01
        return model

    report = audited(partial(loop, True, untrained, partial(summed, label_smoothing=0.1)), declared="token_mean")
    assert report.verdict == "inconclusive"


def test_a_head_that_is_differentiated_in_chunks_is_not_accused():
    def script():
        model = Own()
        for batch in batches_of([[9, 9], [15, 15], [6, 6]], prompt=1):
            hidden = model(**batch, hidden_only=True)[:, :-1]
            cut = hidden.detach().requires_grad_()
            for chunk, targets in zip(cut.chunk(3, 1), batch["labels"][:, 1:].chunk(3, 1), strict=True):
                (functional.cross_entropy(model.head(chunk).transpose(1, 2), targets, reduction="sum") / 60).backward()
            hidden.backward(cut.grad)
        torch.optim.SGD(model.parameters()).step()

    assert audited(script, declared="token_mean").verdict == "inconclusive"


def test_a_second_backward_call_through_one_pass_is_not_clean():
    def loss(model, batch):
        by_token = token_losses(model, batch)
        (by_token.sum() / TOKENS).backward(retain_graph=True)
        return by_token.mean()

    assert audited(partial(loop, loss=loss)).verdict == "inconclusive"


@pytest.mark.parametrize("is_scaled", [False, True])
def test_two_optimisers(is_scaled):
    def script():
        model, scaler = Own(), torch.amp.GradScaler("cpu", enabled=is_scaled)
        optimizers = [torch.optim.SGD([x for x in model.parameters() if x.ndim == ndim]) for ndim in (1, 2)]
        for batch in batches_of(SIZES):
            scaler.scale(summed(model, batch) / TOKENS).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)

    assert audited(script).verdict == "clean"


@pytest.mark.slow
def test_no_sync_and_a_short_last_step():
    def script(is_right):
        model = nn.parallel.DistributedDataParallel(Own())
        *first, last = batches_of(UNEVEN)[torch.distributed.get_rank() :: 2]

        def backward(batch):  # a whole step would have five micro-batches
            scored = (batch["labels"] != -100).sum()
            (summed(model, batch) * (2 / 106 if is_right else 1 / scored / 5)).backward()

        with model.no_sync():
            for batch in first:
                backward(batch)
        backward(last)
        torch.optim.SGD(model.parameters()).step()

    assert audited(partial(script, True), ranks=2).verdict == "clean"
    assert audited(partial(script, False), ranks=2).faults == ["mean_of_means"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loop_with_the_ledger_is_clean(ranks):
    def script():
        model = Own() if ranks == 1 else nn.parallel.DistributedDataParallel(Own())
        ledger = isograd.Ledger(model)
        for batch in batches_of(UNEVEN[:5])[torch.distributed.get_rank() if ranks > 1 else 0 :: ranks]:
            is_scored = batch["labels"][:, 1:] != -100
            ledger.backward(isograd.Term(token_losses(model, batch)[is_scored], isograd.Tokens(is_scored.sum(1))))
        ledger.settle(max_grad_norm=0.01)
        torch.optim.SGD(model.parameters()).step()

    report = audited(script, ranks)
    assert (report.verdict, report.aggregation) == ("clean", "token_mean") and "the place of clipping" in report.probes


def test_the_advice_on_a_mean_over_sequences_makes_it_checkable():
    assert "different numbers of sequences" in audited(partial(train, "by_sequence")).not_applied["mean_of_means"]
    assert audited(partial(train, "by_sequence", sizes=[[3, 11], [17, 6, 2], [8, 5]])).verdict == "clean"


@pytest.mark.parametrize("has_optimiser", [True, False])
def test_a_script_that_never_calls_backward_saves_nothing(has_optimiser):
    def script():
        model = Own()
        weights = list(model.parameters())
        for weight, grad in zip(
            weights, torch.autograd.grad(summed(model, batches_of(SIZES)[0]), weights), strict=True
        ):
            weight.grad = grad
        if has_optimiser:
            torch.optim.SGD(weights).step()
        torch.save(model.state_dict(), "trained.pt")

    if has_optimiser:
        with pytest.raises(InputError, match="in a backward call"):
            audited(script)
    else:
        assert "about to save" in records_of(script)[0]["stopped"]


def test_an_error_in_the_watcher_is_not_blamed_on_the_script(monkeypatch):
    monkeypatch.setattr("isograd.audit.live.watcher.passes.read", None)
    assert "TypeError" in records_of(loop)[0]["failed"]
