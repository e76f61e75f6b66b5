"""A faulty and a mended step for each fault that `isograd audit` names.

    isograd audit examples/audit_gallery.py:mean_of_means
    isograd audit examples/audit_gallery.py:dead_kl --batches policy

GALLERY, at the end, lists each pair with the options that it needs.
"""

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_


def token_losses(model, batch):
    """[rows, length - 1], with 0 where a token is not scored."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")


def count(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def backward(losses):
    total = 0.0
    for loss in losses:
        loss.backward()
        total += loss.item()
    return total


# Denominators


def token_mean(model, micro_batches):
    tokens = sum(map(count, micro_batches))
    return backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def mean_of_means(model, micro_batches):
    return backward(model(**batch).loss / len(micro_batches) for batch in micro_batches)


def divided_twice(model, micro_batches):
    loss = token_mean(model, micro_batches)
    for parameter in model.parameters():
        parameter.grad /= sum(map(count, micro_batches))
    return loss


def never_divided(model, micro_batches):
    total = backward(token_losses(model, batch).sum() for batch in micro_batches)
    return total / sum(map(count, micro_batches))  # only the log is divided


def count_before_shift(model, micro_batches):
    tokens = sum((batch["labels"] != -100).sum() for batch in micro_batches)
    return backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def lost_micro_batch(model, micro_batches):
    for batch in micro_batches:
        model.zero_grad()
        (token_losses(model, batch).sum() / sum(map(count, micro_batches))).backward()


def empty_piece(model, micro_batches):
    tokens = sum(map(count, micro_batches))
    return backward(model(**batch).loss * count(batch) / tokens for batch in micro_batches)  # 0 / 0, times 0


def nondeterministic(model, micro_batches):
    model.model.norm.register_forward_hook(lambda _, __, hidden: torch.nn.functional.dropout(hidden, 0.1))
    return token_mean(model, micro_batches)


def unexplained(model, micro_batches):
    """Trains on the harder half of each micro-batch's tokens."""
    for batch in micro_batches:
        losses = token_losses(model, batch)[batch["labels"][:, 1:] != -100]
        (losses[losses >= losses.median()].sum() / sum(map(count, micro_batches))).backward()


def hard_tokens(model, micro_batches):
    """The same, with the median of the whole step."""
    losses = torch.cat([token_losses(model, batch)[batch["labels"][:, 1:] != -100] for batch in micro_batches])
    (losses[losses >= losses.median()].sum() / len(losses)).backward()


# Clipping and metrics


def clipped_too_early(model, micro_batches, optimizer):
    for batch in micro_batches:
        (token_losses(model, batch).sum() / sum(map(count, micro_batches))).backward()
        clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def clipped_last(model, micro_batches, optimizer):
    token_mean(model, micro_batches)
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def metric_merge(model, micro_batches):
    worst = [token_losses(model, batch).max() for batch in micro_batches]
    return {"loss": token_mean(model, micro_batches), "worst_token": sum(worst) / len(worst)}


def merged_by_rule(model, micro_batches):
    worst = [token_losses(model, batch).max() for batch in micro_batches]
    return {"loss": token_mean(model, micro_batches), "worst_token": max(worst)}


# Ranks


def global_count(micro_batches):
    dist.all_reduce(tokens := sum(map(count, micro_batches)))
    return tokens


def over_ranks(model, micro_batches):
    tokens = global_count(micro_batches) / dist.get_world_size()  # since DDP averages
    backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def world_size_factor(model, micro_batches):
    tokens = global_count(micro_batches)
    backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def hang(model, micro_batches):
    tokens = global_count(micro_batches) / dist.get_world_size()
    backward(token_losses(model, batch).sum() / tokens for batch in micro_batches if count(batch))


# Packed rows


def packed_step(model, micro_batches, targets_of):
    targets = list(map(targets_of, micro_batches))
    tokens = sum((own != -100).sum() for own in targets)
    logits = (
        model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits[0] for batch in micro_batches
    )
    return backward(cross_entropy(x, own, reduction="sum") / tokens for x, own in zip(logits, targets, strict=True))


def boundary_leak(model, micro_batches):
    def rolled(batch):
        targets = batch["labels"][0].roll(-1)
        targets[-1] = -100  # only the row's end, not each sequence's
        return targets

    return packed_step(model, micro_batches, rolled)


def packed(model, micro_batches):
    return packed_step(
        model, micro_batches, lambda b: b["labels"].masked_fill(b["position_ids"] == 0, -100)[0].roll(-1)
    )


# Policy gradients


def policy_step(model, micro_batches, total):
    tokens = sum(batch["mask"].sum() for batch in micro_batches)

    def loss(batch):
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
        logprobs = logits.log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
        return total(logprobs, batch, batch["mask"], batch["advantages"][:, None].expand_as(logprobs), tokens)

    return backward(map(loss, micro_batches))


def k3(difference):
    return torch.expm1(-difference) + difference


def selected(estimator):
    def total(logprobs, batch, mask, advantages, tokens):
        p, old, ref = logprobs[mask], batch["old_logprobs"][mask], batch["ref_logprobs"][mask]
        return (-advantages[mask] * (p - old).exp() + 0.1 * estimator(p - ref)).sum() / tokens

    return total


def policy(model, micro_batches):
    return policy_step(model, micro_batches, selected(k3))


def dead_kl(model, micro_batches):
    return policy_step(model, micro_batches, selected(lambda difference: difference))


def unmasked_term(model, micro_batches):
    def total(logprobs, batch, mask, advantages, tokens):
        kl = k3(logprobs - batch["ref_logprobs"]).mean() / len(micro_batches)  # prompts and padding too
        return selected(torch.zeros_like)(logprobs, batch, mask, advantages, tokens) + 0.1 * kl

    return policy_step(model, micro_batches, total)


def nan_under_mask(model, micro_batches):
    def total(logprobs, batch, mask, advantages, tokens):
        return (-advantages * (logprobs - batch["old_logprobs"]).exp() * mask).sum() / tokens

    return policy_step(model, micro_batches, total)


# Each faulty step has its fault's name.
GALLERY = [
    (mean_of_means, token_mean, {}),
    (divided_twice, token_mean, {}),
    (never_divided, token_mean, {}),
    (count_before_shift, token_mean, {}),
    (lost_micro_batch, token_mean, {}),
    (empty_piece, token_mean, {}),
    (nondeterministic, token_mean, {}),
    (unexplained, hard_tokens, {}),
    (clipped_too_early, clipped_last, {}),
    (metric_merge, merged_by_rule, {}),
    (world_size_factor, over_ranks, {"ranks": 2}),
    (hang, over_ranks, {"ranks": 2, "timeout": 3}),
    (boundary_leak, packed, {"batches": "packed"}),
    (dead_kl, policy, {"batches": "policy"}),
    (unmasked_term, policy, {"batches": "policy"}),
    (nan_under_mask, policy, {"batches": "policy"}),
]
