"""The adapters run the real packages, and the audit finds in them what docs/audit.md says."""

import pytest

from isograd.audit import adapters, assert_clean, audit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "settings", "options", "faults"),
    [
        (adapters.trainer, {}, {}, []),
        (adapters.trainer, {}, {"family": "mixtral"}, ["unexplained"]),
        (adapters.trl_sft, {}, {}, ["metric_merge"]),
        (adapters.trl_grpo, {"loss_type": "dapo", "beta": 0.1}, {}, ["metric_merge"]),
        (adapters.trl_grpo, {"loss_type": "bnpo"}, {}, ["mean_of_means"]),
        (adapters.trl_grpo, {"top_entropy_quantile": 0.2}, {}, ["unexplained"]),
        (adapters.trl_dpo, {"loss_type": "sft"}, {}, ["mean_of_means"]),
        (adapters.liger_grpo, {"loss_type": "dapo"}, {}, ["mean_of_means"]),
        (adapters.liger_grpo, {"loss_type": "dapo", "num_items_in_batch": True}, {}, []),
    ],
)
def test_an_external_package(adapter, settings, options, faults):
    report = audit(adapter(**settings), **options)
    assert report.faults == faults
    gradient_is_wrong = any(fault != "metric_merge" for fault in faults)
    assert (report.cut_difference > 1e-2) == gradient_is_wrong


def test_a_subclass_of_trainer():
    from transformers import Trainer

    class DropsNumItemsInBatch(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    with pytest.raises(AssertionError, match="never_divided"):
        assert_clean(adapters.trainer(DropsNumItemsInBatch))


@pytest.mark.parametrize(
    ("settings", "options", "aggregation"),
    [
        pytest.param({}, {"ranks": 2}, "token_mean", marks=pytest.mark.slow),
        ({"objective": "gspo", "aggregation": "seq_mean_token_mean", "kl_coef": 0.1}, {}, "seq_mean_token_mean"),
        ({"objective": "dpo"}, {}, "pair_mean"),
    ],
    ids=["sft", "gspo", "dpo"],
)
def test_isograd_itself_is_clean(settings, options, aggregation):
    report = audit(adapters.isograd(**settings), **options)
    assert report.findings == []
    assert report.aggregation == aggregation
