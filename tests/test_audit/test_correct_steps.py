"""The audit finds nothing in a correct step, however it is written, and names its aggregation."""

import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from audit_steps import (
    backward,
    count,
    dpo_losses,
    gallery,
    loss_mask,
    next_token_logits,
    row_count,
    scale_gradient,
    sequence_mean,
    token_losses,
    token_sum,
    total_count,
)
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils import clip_grad_norm_

from isograd.audit import audit


def num_items_in_batch(model, batches):
    return backward(model(**batch, num_items_in_batch=total_count(batches)).loss for batch in batches)


def reweighted_means(model, batches):
    non_empty = filter(count, batches)
    return backward(model(**batch).loss * count(batch) / total_count(batches) for batch in non_empty)


def divide_at_the_end(model, batches):
    """Also returns values that rightly vary: a count of micro-batches, a time, and a string."""
    loss = token_sum(model, batches) / total_count(batches)
    scale_gradient(model, 1 / total_count(batches))
    norm = clip_grad_norm_(model.parameters(), 0.01)
    return {"loss": loss, "norm": norm, "micro_batches": len(batches), "time": time.time(), "note": "text"}


def gather_and_multiply(model, batches):
    for batch in batches:
        targets = batch["labels"][:, 1:].clamp(min=0)
        logprobs = next_token_logits(model, batch).float().log_softmax(-1).gather(2, targets[..., None])[..., 0]
        loss = -(logprobs * loss_mask(batch)).sum() / (total_count(batches) + 1e-8)
        loss.backward()


def running_mean(model, batches):
    tokens = 0
    for batch in filter(count, batches):
        if tokens:
            scale_gradient(model, tokens / (tokens + count(batch)))
        tokens += count(batch)
        loss = token_losses(model, batch).sum() / tokens
        loss.backward()


def autograd_grad(model, batches):
    loss = sum(token_losses(model, batch).sum() for batch in batches) / total_count(batches)
    grads = torch.autograd.grad(loss, model.parameters())
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad
    return loss


def hand_written_head(model, batches):
    """Writes the head's gradient itself, as a fused kernel does, and leaves the rest to autograd."""
    weight = model.lm_head.weight
    weight.grad = torch.zeros_like(weight)
    for batch in batches:
        mask = loss_mask(batch)
        hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state[:, :-1][mask]
        with torch.no_grad():
            probabilities = (hidden @ weight.T).softmax(-1)
            targets = one_hot(batch["labels"][:, 1:][mask], num_classes=len(weight))
            logit_grad = (probabilities - targets) / total_count(batches)
            weight.grad += logit_grad.T @ hidden
        hidden.backward(logit_grad @ weight.detach())


def under_autocast(model, batches):
    with torch.autocast("cpu", torch.bfloat16):
        losses = [token_losses(model, batch).sum() / total_count(batches) for batch in batches]
    return backward(losses)


def label_smoothing_and_z_loss(model, batches):
    def loss(batch):
        mask = loss_mask(batch)
        logits = next_token_logits(model, batch)[mask]
        smoothed = cross_entropy(logits, batch["labels"][:, 1:][mask], reduction="sum", label_smoothing=0.1)
        z_loss = logits.logsumexp(-1).square().sum()
        return (smoothed + 0.01 * z_loss) / total_count(batches)

    return backward(map(loss, batches))


def squared_loss(model, batches):
    """Like a focal loss, it only rescales each token's cross-entropy gradient."""
    return backward((token_losses(model, batch) ** 2).sum() / total_count(batches) for batch in batches)


def constant_divisor(model, batches):
    return token_sum(model, batches, 1 / 512)


def dr_grpo(model, batches):
    return token_sum(model, batches, 1 / row_count(batches) / 16)


def no_sync(model, batches):
    tokens = gallery.global_count(batches)
    loss = torch.zeros(())
    for batch in batches:
        with nullcontext() if batch is batches[-1] else model.no_sync():
            loss += token_sum(model, [batch])
    scale_gradient(model, dist.get_world_size() / tokens)
    clip_grad_norm_(model.parameters(), 1.0)
    dist.all_reduce(loss)
    return loss / tokens


def dpo(model, batches):
    pairs = sum(len(batch["ref_chosen_logps"]) for batch in batches)
    return backward(dpo_losses(model, batch).sum() / pairs for batch in batches)


QUICK_CASES = [
    (num_items_in_batch, {}, "token_mean"),
    (dr_grpo, {}, "seq_mean_token_const"),
    (dpo, {"batches": "preference"}, "pair_mean"),
]
SLOW_CASES = [
    (reweighted_means, {}, "token_mean"),
    (divide_at_the_end, {"aggregation": "token_mean"}, "token_mean"),
    (gather_and_multiply, {}, "token_mean"),
    (running_mean, {}, "token_mean"),
    (autograd_grad, {}, "token_mean"),
    (hand_written_head, {}, "token_mean"),
    (under_autocast, {}, "token_mean"),
    (label_smoothing_and_z_loss, {}, "token_mean"),
    (squared_loss, {}, "token_mean"),
    (token_sum, {}, "token_sum"),
    (constant_divisor, {}, "token_const"),
    (sequence_mean, {}, "seq_mean_token_mean"),
    (no_sync, {"ranks": 3}, "token_mean"),
]


@pytest.mark.parametrize(
    ("step", "options", "aggregation"),
    [pytest.param(*case, id=case[0].__name__) for case in QUICK_CASES]
    + [pytest.param(*case, id=case[0].__name__, marks=pytest.mark.slow) for case in SLOW_CASES],
)
def test_a_correct_step_is_clean(step, options, aggregation):
    report = audit(step, **options)
    assert report.findings == []
    assert report.aggregation == aggregation
