"""Show a faulty and a fixed step for each fault that `isograd audit` names.

    isograd audit examples/audit_gallery.py:mean_of_means
    isograd audit examples/audit_gallery.py:dead_kl --batches policy

Each faulty step has its fault's name. GALLERY, at the end, pairs it with its fix and the options that it needs.
"""

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, dropout
from torch.nn.utils import clip_grad_norm_


def next_token_logits(model, batch):
    """Return logits of shape [rows, length - 1, vocabulary], aligned with `input_ids[:, 1:]`."""
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]


def token_losses(model, batch):
    """Return each token's cross-entropy, of shape [rows, length - 1], with 0 where a token is not scored."""
    logits = next_token_logits(model, batch)
    return cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction="none")


def loss_mask(batch):
    """Return a mask of shape [rows, length - 1] that is true where a token is scored."""
    return batch["labels"][:, 1:] != -100


def count(batch):
    """Count the scored tokens of one micro-batch."""
    return loss_mask(batch).sum()


def total_count(micro_batches):
    """Count the scored tokens of all micro-batches on this rank."""
    return sum(count(batch) for batch in micro_batches)


def backward(losses):
    """Call backward on each loss in turn, and return their sum."""
    total = 0.0
    for loss in losses:
        loss.backward()
        total += loss.item()
    return total


# Denominators


def token_mean(model, micro_batches):
    """Correct: divides each micro-batch's sum by the token count of the whole step."""
    tokens = total_count(micro_batches)
    return backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def mean_of_means(model, micro_batches):
    """Averages the micro-batches' own means."""
    return backward(model(**batch).loss / len(micro_batches) for batch in micro_batches)


def divided_twice(model, micro_batches):
    """Divides the loss by the token count, and then the gradient too."""
    loss = token_mean(model, micro_batches)
    for parameter in model.parameters():
        parameter.grad /= total_count(micro_batches)
    return loss


def never_divided(model, micro_batches):
    """Differentiates the sum, and divides only the number that it logs."""
    total = backward(token_losses(model, batch).sum() for batch in micro_batches)
    return total / total_count(micro_batches)


def count_before_shift(model, micro_batches):
    """Counts a label at position 0, which nothing predicts."""
    tokens = sum((batch["labels"] != -100).sum() for batch in micro_batches)
    return backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def lost_micro_batch(model, micro_batches):
    """Clears the gradient before each micro-batch, so only the last one counts."""
    for batch in micro_batches:
        model.zero_grad()
        loss = token_losses(model, batch).sum() / total_count(micro_batches)
        loss.backward()


def empty_piece(model, micro_batches):
    """Reweights each micro-batch's own mean. With no scored token that mean is NaN, and NaN times 0 is NaN."""
    tokens = total_count(micro_batches)
    return backward(model(**batch).loss * count(batch) / tokens for batch in micro_batches)


def nondeterministic(model, micro_batches):
    """Leaves dropout on."""
    model.model.norm.register_forward_hook(lambda module, inputs, hidden: dropout(hidden, 0.1))
    return token_mean(model, micro_batches)


def unexplained(model, micro_batches):
    """Trains on the harder half of the tokens, with a median taken in each micro-batch."""
    for batch in micro_batches:
        losses = token_losses(model, batch)[loss_mask(batch)]
        hard_losses = losses[losses >= losses.median()]
        loss = hard_losses.sum() / total_count(micro_batches)
        loss.backward()


def hard_tokens(model, micro_batches):
    """Correct: trains on the harder half of the tokens, with the median of the whole step."""
    losses = torch.cat([token_losses(model, batch)[loss_mask(batch)] for batch in micro_batches])
    hard_losses = losses[losses >= losses.median()]
    loss = hard_losses.sum() / len(losses)
    loss.backward()


# Clipping and metrics


def clipped_too_early(model, micro_batches, optimizer):
    """Clips the gradient after every micro-batch."""
    for batch in micro_batches:
        loss = token_losses(model, batch).sum() / total_count(micro_batches)
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def clipped_last(model, micro_batches, optimizer):
    """Correct: clips once, after the last backward pass."""
    token_mean(model, micro_batches)
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def metric_merge(model, micro_batches):
    """Logs the mean of the micro-batches' maxima."""
    maxima = [token_losses(model, batch).max() for batch in micro_batches]
    return {"loss": token_mean(model, micro_batches), "worst_token": sum(maxima) / len(maxima)}


def merged_by_rule(model, micro_batches):
    """Correct: logs the maximum of the micro-batches' maxima."""
    maxima = [token_losses(model, batch).max() for batch in micro_batches]
    return {"loss": token_mean(model, micro_batches), "worst_token": max(maxima)}


# Ranks


def global_count(micro_batches):
    """Count the scored tokens of all micro-batches on all ranks."""
    tokens = total_count(micro_batches)
    dist.all_reduce(tokens)
    return tokens


def over_ranks(model, micro_batches):
    """Correct: DDP averages the ranks' gradients, so each rank divides by the mean count of a rank."""
    tokens = global_count(micro_batches) / dist.get_world_size()
    backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def world_size_factor(model, micro_batches):
    """Divides by the global count, and forgets that DDP divides by the world size as well."""
    tokens = global_count(micro_batches)
    backward(token_losses(model, batch).sum() / tokens for batch in micro_batches)


def hang(model, micro_batches):
    """Skips empty micro-batches, so one rank misses an all-reduce that the others wait in."""
    tokens = global_count(micro_batches) / dist.get_world_size()
    non_empty = [batch for batch in micro_batches if count(batch) > 0]
    backward(token_losses(model, batch).sum() / tokens for batch in non_empty)


# Packed rows


def packed_step(model, micro_batches, targets_of):
    """Take a token mean over packed rows. `targets_of(batch)` gives the shifted labels, of shape [length]."""
    tokens = sum((targets_of(batch) != -100).sum() for batch in micro_batches)

    def loss(batch):
        logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits[0]
        return cross_entropy(logits, targets_of(batch), reduction="sum") / tokens

    return backward(loss(batch) for batch in micro_batches)


def boundary_leak(model, micro_batches):
    """Shifts the packed row as a whole, so each sequence's last token predicts the next one's first."""

    def targets_of(batch):
        targets = batch["labels"][0].roll(-1)
        targets[-1] = -100
        return targets

    return packed_step(model, micro_batches, targets_of)


def packed(model, micro_batches):
    """Correct: drops the label of each sequence's first token before the shift."""

    def targets_of(batch):
        starts_a_sequence = batch["position_ids"][0] == 0
        return batch["labels"][0].masked_fill(starts_a_sequence, -100).roll(-1)

    return packed_step(model, micro_batches, targets_of)


# Policy gradients


def policy_step(model, micro_batches, loss_of):
    """Accumulate `loss_of(logprobs, batch, tokens)`, where `tokens` is the count of the whole step."""
    tokens = total_count(micro_batches)

    def loss(batch):
        next_tokens = batch["input_ids"][:, 1:, None]
        logprobs = next_token_logits(model, batch).log_softmax(-1).gather(2, next_tokens).squeeze(2)
        return loss_of(logprobs, batch, tokens)

    return backward(loss(batch) for batch in micro_batches)


def k1(log_ratio):
    """Estimate the KL divergence in the plain way, from log(policy / reference)."""
    return log_ratio


def k3(log_ratio):
    """Estimate the KL divergence as GRPO does, from log(policy / reference)."""
    return torch.expm1(-log_ratio) + log_ratio


def selected(kl_estimator):
    """Return a policy loss with a KL penalty, which selects the scored tokens before it computes anything."""

    def loss_of(logprobs, batch, tokens):
        mask = batch["mask"]
        advantages = batch["advantages"][:, None].expand_as(logprobs)[mask]
        scored = logprobs[mask]
        ratio = (scored - batch["old_logprobs"][mask]).exp()
        kl = kl_estimator(scored - batch["ref_logprobs"][mask])
        return (-advantages * ratio + 0.1 * kl).sum() / tokens

    return loss_of


def policy(model, micro_batches):
    """Correct: takes a policy gradient with a k3 penalty, on only the scored tokens."""
    return policy_step(model, micro_batches, selected(k3))


def dead_kl(model, micro_batches):
    """Differentiates k1, whose gradient does not depend on the reference."""
    return policy_step(model, micro_batches, selected(k1))


def unmasked_term(model, micro_batches):
    """Masks the policy term, but takes the KL penalty over prompts and padding too."""
    policy_loss = selected(kl_estimator=torch.zeros_like)

    def loss_of(logprobs, batch, tokens):
        kl = k3(logprobs - batch["ref_logprobs"]).mean() / len(micro_batches)
        return policy_loss(logprobs, batch, tokens) + 0.1 * kl

    return policy_step(model, micro_batches, loss_of)


def nan_under_mask(model, micro_batches):
    """Multiplies by the mask after `exp`, which may have overflowed."""

    def loss_of(logprobs, batch, tokens):
        ratio = (logprobs - batch["old_logprobs"]).exp()
        return (-batch["advantages"][:, None] * ratio * batch["mask"]).sum() / tokens

    return policy_step(model, micro_batches, loss_of)


# (the faulty step, the fixed step, the options of `audit`)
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
