"""Bad input exits with 2 and one message that names the place and the cause."""

import pytest
import tiny

GOOD = '{"text": "abc"}\n'
GRPO = "grpo --data p.jsonl --max-new-tokens 4"


@pytest.fixture
def early(cli, monkeypatch):
    """Here, loading weights would be a failure."""
    monkeypatch.setattr("isograd.loading.pretrained.Pretrained.weights", lambda *_, **__: pytest.fail("found too late"))
    cli.write("d.jsonl", GOOD)
    cli.write("p.jsonl", [{"prompt": "a", "answer": "1"}, {"prompt": "b"}])
    yield cli
    assert not (cli.path / "failed").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "not valid JSON"),
        ("[1, 2]", "must be a JSON object"),
        ('{"body": "a"}', "keys body is in no known format"),
        ('{"text": 5}', "text must be text"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"text": "a", "weight": -1}', "weight must be a number"),
        ('{"text": "a", "weight": NaN}', "weight must be a number"),
        ('{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        ('{"input_ids": [1, 2.5]}', "flat list of integers"),
        ('{"input_ids": [1, [2]]}', "flat list of integers"),
        ('{"input_ids": [1, 96]}', "input_ids holds 96"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "labels holds -1"),
        ('{"messages": [{"role": "user"}]}', "needs a role and a content"),
        ('{"messages": [{"role": "user", "content": 4}]}', "message 1 of messages: content must be text"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
    ],
)
def test_a_broken_line(early, line, message):
    error = early.error(f"sft --data d.jsonl --eval-data {early.write('bad.jsonl', GOOD * 2 + line)}")
    assert "bad.jsonl, line 3" in error
    assert message in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --data nowhere.jsonl", "nowhere.jsonl"),
        ("sft", "--data is required"),
        ("sft --data d.jsonl --config nowhere.yaml", "cannot read nowhere.yaml"),
        ("sft --data d.jsonl --bach-size 2", "Did you mean --batch-size?"),
        ("sft --data d.jsonl --batch-size 0", "--batch-size: input should be greater than 0"),
        ("sft --data d.jsonl --lr -1e-3", "--lr: input should be greater"),
        ("sft --data d.jsonl --lr nan", "--lr: input should be a finite number"),
        ("sft --data d.jsonl --aggregation mean", "token_mean"),
        ("sft --data d.jsonl --aggregation token_const", "needs a positive denominator"),
        ("sft --data d.jsonl --aggregation pair_mean", "for preference losses"),
        ("sft --data d.jsonl --steps 1 --epochs 1", "not both"),
        ("sft --data d.jsonl --lora-alpha 8", "lora_alpha applies only with lora_rank"),
        ("sft --data d.jsonl --momentum 0.9", "momentum applies only with optimizer sgd"),
        ("sft --data d.jsonl --moe-aux-coef 0.1", "needs a mixture-of-experts model"),
        ("sft --data d.jsonl --max-length 9999", "above the model's own limit"),
        ("sft --data d.jsonl --device cuda:99", "not on this machine"),
        ("sft --data d.jsonl --model ./nowhere", "cannot load the model configuration of './nowhere'"),
        ("sft --data d.jsonl --output d.jsonl", "is a file"),
        ("dpo --data d.jsonl", "needs chosen and rejected"),
        ("dpo --data d.jsonl --aggregation token_mean", "does not apply to dpo"),
        (f"{GRPO} --reward exact", "Did you mean 'exact_match'?"),
        (f"{GRPO} --reward exact_match", "p.jsonl, line 2: reward exact_match needs the right answer"),
        (f"{GRPO} --reward nowhere.py:f", "cannot read nowhere.py"),
        (f"{GRPO} --reward math --objective cispo --clip-low 0.1", "clip_low does not apply to cispo"),
        (f"{GRPO} --reward math --kl-coef 0 --kl-estimator k2", "only with a kl_coef"),
        (f"{GRPO} --reward math --correction-clip 0 2", "correction_clip applies only with correction"),
        (f"{GRPO} --reward math --group-size 1", "every advantage is 0"),
    ],
)
def test_a_bad_option(early, line, message):
    assert message in early.error(line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbach_size: 2", "c.yaml, line 2: isograd sft has no option bach_size. Did you mean batch_size?"),
        ("seed: 1\nlr: fast", "c.yaml, line 2: lr: input should be a valid number"),
        ("lr: 1\nlr: 2", "lr is set twice"),
        ("lr: [1", "not valid YAML"),
        ("- lr", "key: value"),
        ("format_version: 99", "format 99"),
    ],
)
def test_a_bad_config_file(early, text, message):
    assert message in early.error(f"sft --data d.jsonl --config {early.write('c.yaml', text)}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(completions): pass", "unknown function 'f'"),
        ("def f(:", "SyntaxError"),
        ("def f(a, b): pass", "needs TRL's signature"),
        ("def f(completions, answer): pass", "line 2: r.py:f needs the argument answer"),
    ],
)
def test_a_reward_function_that_cannot_work(early, source, message):
    assert message in early.error(f"{GRPO} --reward {early.write('r.py', source)}:f")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tokens['logprobs'].mean()", "divided already"),
        ("Term(tokens['logprobs'] / len(tokens['logprobs']), tokens)", "depends on the cut"),
        ("Term(tokens['logprobs'] * tokens['logprobs'].mean(), tokens)", "depends on the cut"),
        ("Term(tokens['advantages'], tokens)", "m.py, line 2: the loss needs the input 'advantages'"),
    ],
)
def test_a_users_loss_that_would_break_the_promise(early, body, message):
    early.write("m.py", f"from isograd import Term\ndef f(tokens): return {body}")
    assert message in early.error("sft --data d.jsonl --loss m.py:f")


def test_a_teacher_with_another_vocabulary(early):
    tiny.save(early.path / "smaller", vocab_size=80)
    assert "vocabulary of 80 tokens" in early.error("distill --data p.jsonl --teacher smaller")
    tiny.tokenizer(merges=[("a", "b")]).save_pretrained(tiny.save(early.path / "other"))
    assert "its token 3 is 'ab'" in early.error("distill --data p.jsonl --teacher other")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1 / 0", "r.py:f raised ZeroDivisionError at r.py, line 2"),
        pytest.param("[1.0]", "one reward for each of the 8", marks=pytest.mark.slow),
        ("[float('nan')] * 8", "returned nan"),
        pytest.param("['1'] * 8", "returned '1'", marks=pytest.mark.slow),
    ],
)
def test_a_reward_that_fails_later_loses_no_step(cli, result, message):
    cli.write("p.jsonl", [{"prompt": "a"}])
    cli.write(
        "r.py", f"def f(completions, trainer_state):\n    return {result} if trainer_state.global_step else range(8)"
    )
    assert message in cli.error(f"{GRPO} --reward r.py:f --steps 3")
    assert len(cli.rows("failed/metrics.jsonl")) == 1
    assert (cli.path / "failed/model/model.safetensors").exists()


def test_a_run_folder_is_never_overwritten_unasked(cli):
    cli.write("d.jsonl", GOOD)
    first = cli.run("sft --data d.jsonl --steps 2")
    cli.write("run/notes.txt", "mine")
    assert "--overwrite" in cli.error("sft --data d.jsonl --output run")
    assert "nowhere" in cli.error("sft --data nowhere.jsonl --output run --overwrite")
    assert cli.rows("run/metrics.jsonl") == first
    assert len(cli.run("sft --data d.jsonl --overwrite")) == 1
    assert (cli.path / "run/notes.txt").exists()
