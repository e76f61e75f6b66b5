"""The live audit's verdicts. The watcher goes into forks of this process, which spares each script its imports."""

import json
import os
import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

import forking
import pytest
import tiny
import torch
from live_loops import UNEVEN, VOCABULARY, Own, batches_of, token_losses, train
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

from isograd import InputError
from isograd.audit.live.verdict import judge
from isograd.audit.live.watcher.recorder import install
from isograd.audit.report import as_html, as_text


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())  # nothing was saved


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Load what these calls import, so that each fork need not."""
    tiny.with_lora(tiny.model(), ["q_proj"])
    torch.optim.SGD(Own().parameters())


def records_of(script, ranks=1):
    def watched(_):
        install(folder)
        script()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "audit.pid").write_text(str(os.getpid()))
        processes, deadline = forking.start(ranks, watched, folder), time.monotonic() + 60
        try:
            while len(files := list(Path(folder).glob("*.json"))) < ranks:
                ended = [Path(folder, str(rank)) for rank, process in enumerate(processes) if not process.is_alive()]
                assert not ended, pickle.loads(ended[0].read_bytes())
                assert time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            for process in processes:
                process.kill()
        return sorted((json.loads(file.read_text()) for file in files), key=lambda record: record["rank"])


def audited(script, ranks=1, declared=None):
    report = judge(records_of(script, ranks), declared)
    print(as_text(report, with_weights=True))
    assert as_html(report, "a script").endswith("</html>")
    return report


def fused(model, batch):
    """Compute the losses as a fused head does, with no module that outputs logits."""
    hidden = model(**batch, hidden_only=True)[:, :-1]
    head = getattr(model, "module", model).head
    return cross_entropy(
        (hidden @ head.weight.T + head.bias).transpose(1, 2).float(), batch["labels"][:, 1:], reduction="none"
    )


def sharded(fault):
    model = tiny.model(vocab_size=VOCABULARY)
    for module in (*model.model.layers, model):
        fully_shard(module)
    train(fault, model)


def checkpointed(fault, reentrant):
    model = tiny.with_lora(tiny.model(vocab_size=VOCABULARY), ["q_proj", "down_proj"]).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    train(fault, model)


SETUPS = {
    "own model": (train, 1),
    "fused head": (partial(train, losses=fused), 1),
    "temperature": (partial(train, losses=partial(token_losses, temperature=0.7)), 1),
    "soft cap": (lambda fault: train(fault, tiny.model("gemma2", vocab_size=VOCABULARY)), 1),
    "learnt positions": (lambda fault: train(fault, tiny.model("gpt2", vocab_size=VOCABULARY)), 1),
    "LoRA, checkpointed": (partial(checkpointed, reentrant=False), 1),
    "LoRA, reentrant": (partial(checkpointed, reentrant=True), 1),
    "autocast": (partial(train, autocast=torch.bfloat16), 1),
    "fused under autocast": (partial(train, autocast=torch.bfloat16, losses=fused), 1),
    "bfloat16 weights": (lambda fault: train(fault, Own().bfloat16()), 1),
    "scaler": (lambda fault: train(fault, autocast=torch.float16, scaler=torch.amp.GradScaler("cpu", 2.0**21)), 1),
    "fused Adam": (
        lambda fault: train(fault, autocast=torch.float16, scaler=torch.amp.GradScaler("cpu", 2.0**21), fused=True),
        1,
    ),
    "compile": (lambda fault: train(fault, torch.compile(Own())), 1),
    "DDP": (train, 2),
    "DDP, fused": (partial(train, losses=fused), 2),
    "FSDP": (sharded, 2),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_correct_script_is_clean_and_its_weights_are_read(setup):
    script, ranks = SETUPS[setup]
    report = audited(partial(script, None), ranks)
    assert (report.verdict, report.aggregation) == ("clean", "token_mean")
    seen = [weights for _, _, weights in report.weights[0].rows]
    assert sorted(map(len, seen)) == sorted(size for rows in UNEVEN for size in rows)
    tolerance = 0.1 if report.precision else 1e-4
    assert [x for weights in seen for x in weights] == pytest.approx([1 / 106] * 106, rel=tolerance)
    assert bool(report.precision) == any(word in setup for word in ("autocast", "16", "scaler", "Adam"))
    assert as_text(report).startswith("Clean") != bool(report.precision)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["mean_of_means", "lost_micro_batch"])
@pytest.mark.parametrize("setup", SETUPS)
def test_a_fault_is_named_in_every_setup(setup, fault):
    script, ranks = SETUPS[setup]
    assert audited(partial(script, fault), ranks).faults == [fault]


@pytest.mark.parametrize(
    ("planted", "ranks", "options", "fault"),
    [
        ("mean_of_means", 1, {}, "mean_of_means"),
        *(
            (name, ranks, {}, name)
            for name in ("divided_twice", "never_divided", "clipped_too_early")
            for ranks in (1, 2)
        ),
        ("unmasked_term", 1, {}, "unmasked_term"),
        ("count_before_shift", 2, {"prompt": 0}, "count_before_shift"),
        ("world_size_factor", 2, {}, "world_size_factor"),
        ("divided_late", 1, {}, "divided_twice"),
        ("no_backward", 1, {}, "lost_micro_batch"),
        ("never_synchronised", 2, {}, "lost_micro_batch"),
        ("clipped_while_scaled", 1, {"scaler": torch.amp.GradScaler("cpu")}, "clipped_too_early"),
    ],
)
def test_a_planted_fault(planted, ranks, options, fault):
    assert audited(partial(train, planted, **options), ranks).faults == [fault]


def test_two_faults_that_fit_alike_are_both_named():
    report = audited(partial(train, "world_size_factor", sizes=UNEVEN[:4]), ranks=2)
    assert set(report.faults) == {"world_size_factor", "divided_twice"} and "Any of" in report.findings[0].seen


@pytest.mark.parametrize(
    ("script", "question"),
    [
        (partial(train, "mean_of_means", sizes=[[5, 5], [5, 5]]), "the aggregation"),
        (partial(train, "mean_of_means", sizes=[[3, 7], [6, 4]]), "mean_of_means"),
        (partial(train, "mean_of_means", sizes=[[3, 7]]), "mean_of_means"),
        (partial(train, "mean_of_means", sizes=[[3], [7], [12]]), "mean_of_means"),
        (
            partial(train, "mean_of_means", sizes=[[37] * 4 + [9], [37] * 4 + [10]], autocast=torch.bfloat16),
            "mean_of_means",
        ),
        (partial(train, "mean_of_means", losses=partial(token_losses, label_smoothing=0.1)), "each token's weight"),
        (partial(train, losses=lambda *arguments: token_losses(*arguments).square()), "each token's weight"),
        (partial(train, "extra_term"), "terms beside the tokens' own"),
        (partial(train, "halved"), "the gradient's scale"),
        (partial(train, "clipped_by_hand"), "the gradient's scale"),
    ],
)
def test_what_a_step_cannot_show_is_said(script, question):
    report = audited(script)
    assert report.verdict == "inconclusive" and question in report.open_questions
    assert as_text(report).startswith("Inconclusive") and f"Could not check: {question}" in as_text(report)


def test_a_declared_aggregation_settles_a_question():
    assert audited(partial(train, "by_sequence")).aggregation == "seq_mean_token_mean"
    assert audited(partial(train, "by_sequence"), declared="token_mean").faults == ["mean_of_means"]
    assert audited(partial(train, "mean_of_means", sizes=[[3], [7]]), declared="token_mean").faults == ["mean_of_means"]
    assert audited(partial(train, "halved"), declared="token_mean").faults == ["divided_twice"]
    assert audited(partial(train, "halved"), declared="token_const").verdict == "clean"


def policy_loop(divide, names_them=True):
    """Its first step has no signal, and one sequence of its second has the advantage 0."""
    model, batches = Own(), batches_of(UNEVEN[:3])
    optimizer, before = torch.optim.AdamW(model.parameters(), weight_decay=0.5), model.head.weight.detach().clone()
    for rewards in (torch.zeros(3, 2), torch.tensor([[1.5, -0.5], [0, 0.7], [-2, 0.3]])):
        assert torch.equal(model.head.weight, before)
        for batch, own in zip(batches, rewards, strict=True):
            inputs = {"advantages" if names_them else "a": own, "completion_mask": batch["labels"][:, 1:] != -100}
            logprobs = -token_losses(model, batch, temperature=0.8)
            by_token = -(logprobs - logprobs.detach()).exp() * own[:, None] * inputs["completion_mask"]
            divide(by_token.sum(), inputs["completion_mask"].sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_policy_loss():
    assert audited(partial(policy_loop, lambda total, _: total / 47)).aggregation == "token_mean"
    assert audited(partial(policy_loop, lambda total, _: total / 6 / 256)).aggregation == "seq_mean_token_const"
    assert audited(partial(policy_loop, lambda total, own: total / own / 3)).faults == ["mean_of_means"]
    unnamed = audited(partial(policy_loop, lambda total, own: total / own / 3, names_them=False))
    assert unnamed.verdict == "inconclusive" and "named advantages" in unnamed.not_applied["each token's weight"]


@pytest.mark.parametrize("leaks", [False, True])
def test_packed_sequences(leaks):
    def script():
        model = tiny.model()
        optimizer = torch.optim.SGD(model.parameters())
        for lengths in ([4, 9], [13, 3, 6]):
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            ids = torch.randint(3, 90, positions.shape)
            labels = ids if leaks else ids.masked_fill(positions == 0, -100)
            count = 33 if leaks else 30
            model(input_ids=ids, position_ids=positions, labels=labels, num_items_in_batch=count).loss.backward()
        optimizer.step()

    report = audited(script)
    assert report.faults == ["boundary_leak"] * leaks and len(report.weights[0].rows) == 5


def test_a_warm_up_pass_is_not_accused():
    def script():
        model = Own()
        token_losses(model, batches_of([[4]])[0]).mean().backward()
        train(None, model)

    assert audited(script).open_questions == ["lost_micro_batch"]


def test_a_script_is_ended_before_it_updates_by_hand_or_saves():
    def by_hand():
        model = Own()
        for batch in batches_of(UNEVEN):
            token_losses(model, batch).mean().backward()
            model.head.weight.data -= model.head.weight.grad

    assert "with no step of a torch.optim" in records_of(by_hand)[0]["stopped"]
    no_signal = partial(train, losses=lambda *arguments: 0 * token_losses(*arguments), sizes=[[2]])
    assert "about to save" in records_of(no_signal)[0]["stopped"]


def test_a_model_of_another_kind():
    def script():
        model = torch.nn.Linear(3, 1)
        model(torch.ones(3)).backward()
        torch.optim.SGD(model.parameters()).step()

    with pytest.raises(InputError, match="no gradient had passed through a language model"):
        audited(script)
