"""The audit names each fault, in the gallery's form and in others."""

import time

import pytest
import torch
from audit_steps import (
    backward,
    count,
    dpo_losses,
    gallery,
    next_token_logits,
    row_means,
    scale_gradient,
    sequence_mean,
    token_losses,
    token_sum,
    total_count,
)
from torch.nn.utils import clip_grad_norm_

from isograd import InputError
from isograd.audit import assert_clean, audit
from isograd.audit.findings import FAULTS

FAULTY = {faulty.__name__: (faulty, options) for faulty, _, options in gallery.GALLERY}
FIXED = {fixed.__name__: (fixed, options) for _, fixed, options in gallery.GALLERY}  # several faults share a fix


def gallery_cases(steps):
    return [
        pytest.param(step, options, id=name, marks=[pytest.mark.slow] if "ranks" in options else [])
        for name, (step, options) in steps.items()
    ]


def test_the_gallery_covers_every_fault():
    assert sorted(faulty.__name__ for faulty, _, _ in gallery.GALLERY) == sorted(FAULTS)


@pytest.mark.parametrize(("faulty", "options"), gallery_cases(FAULTY))
def test_a_faulty_gallery_step_has_its_fault(faulty, options):
    assert audit(faulty, **options).faults == [faulty.__name__]


@pytest.mark.parametrize(("fixed", "options"), gallery_cases(FIXED))
def test_a_fixed_gallery_step_is_clean(fixed, options):
    assert_clean(fixed, **options)


def mean_of_sequence_means(model, batches):
    return backward(row_means(model, batch).mean() / len(batches) for batch in batches)


def mean_of_rank_means(model, batches):
    return token_sum(model, batches, 1 / total_count(batches).clamp(min=1))


def mean_of_pair_means(model, batches):
    return backward(dpo_losses(model, batch).mean() / len(batches) for batch in batches)


def also_divides_by_accumulation_steps(model, batches):
    return token_sum(model, batches, 1 / total_count(batches) / len(batches))


def divides_summed_sequence_means_by_accumulation_steps(model, batches):
    return backward(row_means(model, batch).sum() / len(batches) for batch in batches)


def divides_means_by_the_token_count(model, batches):
    return backward(model(**batch).loss / total_count(batches) for batch in batches)


def also_divides_by_a_constant(model, batches):
    return token_sum(model, batches, 1 / total_count(batches) / 4)


def sum_of_means(model, batches):
    return backward(model(**batch).loss for batch in batches)


def multiplies_twice_by_three_ranks(model, batches):
    return token_sum(model, batches, 3**2 / gallery.global_count(batches))


def first_micro_batch_only(model, batches):
    return token_sum(model, batches[:1], 1 / total_count(batches))


def last_micro_batch_only(model, batches):
    model(**batches[-1]).loss.backward()


def z_losses(model, batch):
    return next_token_logits(model, batch).logsumexp(-1).square()


def z_loss_on_padding(model, batches):
    backward(1e-3 * z_losses(model, batch).sum() / total_count(batches) for batch in batches)
    gallery.token_mean(model, batches)


def z_loss_on_prompts(model, batches):
    sums = [(z_losses(model, batch) * batch["attention_mask"][:, 1:]).sum() for batch in batches]
    backward(1e-2 * z_loss / total_count(batches) for z_loss in sums)
    gallery.token_mean(model, batches)


def counts_prompt_tokens(model, batches):
    return token_sum(model, batches, 1 / sum(batch["attention_mask"].sum() for batch in batches))


def counts_an_empty_micro_batch_as_one(model, batches):
    return token_sum(model, batches, 1 / sum(count(batch).clamp(min=1) for batch in batches))


def count_off_by_one(model, batches):
    return token_sum(model, batches, 1 / (total_count(batches) + 1))


def divides_by_a_square_root(model, batches):
    return backward(token_losses(model, batch).sum() / (1 + count(batch)) ** 0.5 for batch in batches)


def clips_before_dividing(model, batches):
    token_sum(model, batches)
    clip_grad_norm_(model.parameters(), 1.0)
    scale_gradient(model, 1 / total_count(batches))


def logs_the_mean_of_means(model, batches):
    gallery.token_mean(model, batches)
    means = [token_losses(model, batch).sum() / count(batch).clamp(min=1) for batch in batches]
    return sum(means) / len(means)


def logs_the_sum(model, batches):
    return gallery.token_mean(model, batches) * total_count(batches)


def logs_the_mean_of_accuracies(model, batches):
    accuracies = []
    for batch in batches:
        correct = next_token_logits(model, batch).argmax(-1) == batch["labels"][:, 1:]
        accuracies.append(correct.sum() / count(batch).clamp(min=1))
    return {"loss": gallery.token_mean(model, batches), "accuracy": sum(accuracies) / len(accuracies)}


def attends_across_sequences(model, batches):
    def add_attention_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"])}

    model.register_forward_pre_hook(add_attention_mask, with_kwargs=True)
    return gallery.packed(model, batches)


CASES = [
    (mean_of_sequence_means, {}, "mean_of_means"),
    (sequence_mean, {"aggregation": "token_mean"}, "mean_of_means"),
    (mean_of_rank_means, {"ranks": 2}, "mean_of_means"),
    (mean_of_pair_means, {"batches": "preference"}, "mean_of_means"),
    (also_divides_by_accumulation_steps, {}, "divided_twice"),
    (divides_summed_sequence_means_by_accumulation_steps, {}, "divided_twice"),
    (divides_means_by_the_token_count, {}, "divided_twice"),
    (also_divides_by_a_constant, {}, "divided_twice"),
    (sum_of_means, {}, "never_divided"),
    (token_sum, {"aggregation": "token_mean"}, "never_divided"),
    (multiplies_twice_by_three_ranks, {"ranks": 3}, "world_size_factor"),
    (first_micro_batch_only, {}, "lost_micro_batch"),
    (last_micro_batch_only, {}, "lost_micro_batch"),
    (z_loss_on_padding, {}, "unmasked_term"),
    (z_loss_on_prompts, {}, "unmasked_term"),
    (counts_prompt_tokens, {}, "unmasked_term"),
    (counts_an_empty_micro_batch_as_one, {}, "empty_piece"),
    (count_off_by_one, {}, "unexplained"),
    (divides_by_a_square_root, {}, "unexplained"),
    (clips_before_dividing, {}, "clipped_too_early"),
    (logs_the_mean_of_means, {}, "metric_merge"),
    (logs_the_sum, {}, "metric_merge"),
    (logs_the_mean_of_accuracies, {}, "metric_merge"),
    (attends_across_sequences, {"batches": "packed"}, "boundary_leak"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("step", "options", "fault"), CASES, ids=[step.__name__ for step, _, _ in CASES])
def test_another_form_of_a_fault(step, options, fault):
    assert audit(step, **options).faults == [fault]


def test_an_exception_in_the_step_is_reported_with_its_line():
    with pytest.raises(InputError, match=r"ZeroDivisionError at .*test_faulty_steps.py, line"):
        audit(lambda model, batches: 1 / 0)


def test_a_step_without_backward_is_refused():
    with pytest.raises(InputError, match="left no gradient"):
        audit(lambda model, batches: model(**batches[0]).loss)


def test_a_step_that_outlasts_the_timeout_is_a_hang(monkeypatch):
    monkeypatch.setattr("isograd.audit.offline.workers._FIRST_CALL_EXTRA_SECONDS", 0)
    (finding,) = audit(lambda model, batches: time.sleep(60), timeout=0.5).findings
    assert (finding.fault, finding.seen) == ("hang", "rank 0 had not returned after 0.5 s (--timeout)")
