"""The options that other trainers' recipes expect do what they do there."""

import math
from pathlib import Path

import formulas
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from runs import RL, command, saved, untimed, write_files
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

CHATS = [{"question": f"What is {n}?", "answer": f"It is {n}."} for n in range(10)]


@pytest.fixture(autouse=True)
def files(cli):
    write_files(cli).write("chats.jsonl", CHATS)


def test_a_warm_up_ratio_and_a_floor_give_transformers_rates(cli):
    line = "sft --data chats.jsonl --batch-size 1 --lr 1e-3 --lr-decay cosine --min-lr 2e-4 --warmup-ratio 0.25"
    rates = [row["lr"] for row in cli.run(line)]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    theirs = get_cosine_with_min_lr_schedule_with_warmup(optimizer, math.ceil(2.5), 10, min_lr=2e-4).lr_lambdas[0]
    # Their first step has the rate 0. We leave that step out.
    assert rates == pytest.approx([1e-3 * theirs(step) for step in (1, 2, 3, *range(3, 10))])
    assert "applies only with lr_decay" in cli.error("sft --data chats.jsonl --min-lr 1e-6")
    assert "above lr" in cli.error("sft --data chats.jsonl --lr-decay linear --min-lr 0.1")


def test_a_warm_up_ratio_ties_a_run_to_its_length(cli):
    cli.run("sft --data chats.jsonl --steps 2 --save-every 2 --warmup-ratio 0.5")
    assert "--steps was 2" in cli.error("sft --resume --steps 4 --output run")


def test_a_fraction_of_an_epoch_is_the_start_of_one(cli):
    line = "sft --data chats.jsonl --batch-size 1"
    assert untimed(cli.run(f"{line} --epochs 1.25", "part")) == untimed(cli.run(f"{line} --epochs 2"))[:13]
    assert len(cli.run(f"{line} --epochs 0.3", "short")) == 3


def test_a_limit_reads_only_the_first_records(cli):
    cli.write("first.jsonl", CHATS[:3])
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text() + "not JSON\n")
    assert untimed(cli.run("sft --data chats.jsonl --limit 3", "limit")) == untimed(cli.run("sft --data first.jsonl"))


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo --reward exact_match --max-new-tokens 3"])
def test_a_system_message_is_as_if_each_record_had_it(cli, method):
    records = [chat | {"chosen": "Yes.", "rejected": "No."} for chat in CHATS[:3]]
    records[0]["system"] = "Own."
    cli.write("bare.jsonl", records)
    cli.write("with.jsonl", [{"system": "Shh."} | record for record in records])
    given = cli.run(f"{method} --data bare.jsonl --system Shh.", "given")
    assert "1 of 3 records have a system message of their own" in cli.stderr
    assert untimed(given) == untimed(cli.run(f"{method} --data with.jsonl"))
    assert "--system needs a chat" in cli.error("dpo --data pairs.jsonl --system Shh.")


def test_a_system_message_opens_an_environments_task(cli):
    cli.write("env.py", "class E:\n    def reset(self): return 'Go.'\n    def get_reward(self): return 0.0\n")
    cli.run("grpo --env env.py:E --steps 1 --batch-size 1 --group-size 2 --max-new-tokens 2 --system Shh.")
    ids = cli.rows("run/samples.jsonl")[0]["calls"][0]["prompt_ids"]
    assert tiny.tokenizer().decode(ids).startswith("<|start|>system\nShh.<|end|>\n<|start|>user\nGo.")


def test_a_chat_template_from_another_model_brings_its_tokens(cli):
    other = tiny.tokenizer(tiny.CHATML.replace("<|start|>", "<|turn|>"))
    other.add_tokens(["<|turn|>", "<|unused|>"], special_tokens=True)
    other.save_pretrained("other")
    cli.run("sft --data chats.jsonl --chat-template other")
    trained, chat = AutoTokenizer.from_pretrained("run/model"), [{"role": "user", "content": "Hi"}]
    assert trained.apply_chat_template(chat)["input_ids"] == other.apply_chat_template(chat)["input_ids"]
    assert "<|unused|>" not in trained.get_vocab()
    assert AutoModelForCausalLM.from_pretrained("run/model").config.vocab_size >= len(trained)


def test_a_reward_may_be_a_modules_function(cli):
    Path("my_package").mkdir()
    by_file = cli.run(f"grpo {RL}", "file")
    Path("rewards.py").replace("my_package/scores.py")
    assert untimed(cli.run(f"grpo {RL.replace('rewards.py', 'my_package.scores')}")) == untimed(by_file)
    assert "No module named 'absent'" in cli.error(f"grpo {RL.replace('rewards.py', 'absent.scores')}")


def test_rslora_is_a_larger_alpha(cli):
    assert "square root" in cli.error("sft --data chats.jsonl --use_rslora")
    scales = [
        get_peft_model(tiny.model(), LoraConfig(r=4, target_modules=["q_proj"], **options)).model.model.layers[0]
        for options in ({"lora_alpha": 3, "use_rslora": True}, {"lora_alpha": 3 * math.sqrt(4)})
    ]
    assert scales[0].self_attn.q_proj.scaling == scales[1].self_attn.q_proj.scaling


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("whole", "ranks"), [("embed_tokens", 1), ("lm_head norm", 2), ("down_proj", 1)])
def test_whole_modules_get_the_full_models_gradient(cli, tied, whole, ranks):
    cli.model = tiny.save(cli.path / "base", tie_word_embeddings=tied)
    step = "sft --data d.jsonl --optimizer sgd --lr 1 --max-grad-norm 0 --micro-batch-tokens 30"
    cli.run(step, "full")
    assert command(cli, ranks, f"{step} --lora-rank 2 --lora-whole {whole} --merge-lora", "run") == [0] * ranks
    full, merged = (AutoModelForCausalLM.from_pretrained(name) for name in ("full/model", "run/merged"))
    names = [name for name in full.state_dict() if name.split(".")[-2] in whole.split()]
    names += ["lm_head.weight", "model.embed_tokens.weight"] if tied and whole != "down_proj" else []
    for name in names:
        torch.testing.assert_close(merged.state_dict()[name], full.state_dict()[name])
    by_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(cli.model), "run/model")
    example = tiny.ragged()[0]
    torch.testing.assert_close(formulas.logits(by_peft, example), formulas.logits(merged, example), atol=1e-4, rtol=0)


def test_whole_modules_resume_sample_and_leave_the_reference_alone(cli):
    line = f"grpo {RL} --lora-rank 2 --lora-whole lm_head --lr 1e-2 --kl-coef 0.1 --track-mismatch"
    first, second = cli.run(f"{line} --steps 2", "whole")
    assert abs(first["kl_mean"]) < 1e-9 < second["kl_mean"] and second["mismatch_k3"] < 1e-9
    cli.run(f"{line} --steps 1 --save-every 1")
    cli.run("grpo --resume --steps 2")
    assert torch.equal(saved(cli, "run"), saved(cli, "whole"))
    assert "Choose from" in cli.error(f"{line} --lora-whole head")


@pytest.mark.parametrize(
    "text", ["steps:\xa02\ndata: chats.jsonl", "steps: 2\xa0# few\ndata:\n\xa0\xa0-\xa0chats.jsonl\xa0\r\n"]
)
def test_no_break_spaces_around_a_yaml_value_are_spaces(cli, text):
    Path("run.yaml").write_text(f"{text}\nsystem: a\xa0b\n", encoding="utf-8")
    assert len(cli.run("sft --config run.yaml")) == 2 and "a\\_b" in Path("run/config.yaml").read_text()
