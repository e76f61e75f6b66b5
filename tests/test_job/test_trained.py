"""isograd export, eval and chat."""

import io
import json
import shutil
from itertools import combinations
from statistics import fmean

import pytest
import tiny
import torch
from job import CHATS, PROMPTS, adapted, logits, reply_logprob, stock, write_all
from safetensors.torch import load_file

import isograd

LORA = "--lora-rank 2 --lr 0.02"


@pytest.fixture
def job(cli):
    write_all(cli)
    return cli


def stored_types(folder):
    declared = json.loads((folder / "config.json").read_text())["dtype"]
    return {declared, *(str(x.dtype).removeprefix("torch.") for x in load_file(folder / "model.safetensors").values())}


def measured(cli, line):
    assert cli.call(f"eval {line} --json") == 0, cli.stderr
    return json.loads(cli.stdout)


def test_an_export_gives_the_adapters_logits_in_the_published_type(job):
    job.model = tiny.save(job.path / "base", dtype=torch.bfloat16)
    job.run(f"sft --data chats.jsonl {LORA} --steps 2")
    expected = adapted(job.model, "run/model")
    assert job.call("export --model run --output exact --dtype float32") == 0
    torch.testing.assert_close(logits(stock("exact")), logits(expected), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(stock(job.model)), logits(expected), atol=0.05)

    assert isograd.export(model="run/model", output="small") == job.path / "small"
    assert stored_types(job.path / "small") == {"bfloat16"}
    exact, small = (load_file(f"{name}/model.safetensors") for name in ("exact", "small"))
    torch.testing.assert_close({name: x.float() for name, x in small.items()}, exact, rtol=2**-7, atol=0)
    assert {path.name for path in (job.path / "small").iterdir()} == {
        *("isograd.json", "README.md"),
        *(path.name for path in job.model.iterdir()),
    }


@pytest.mark.slow
def test_the_published_type_is_found_through_several_stages(job):
    job.model = tiny.save(job.path / "base", dtype=torch.bfloat16)
    job.run("sft --data chats.jsonl --steps 1", "one")
    job.run("sft --model one --data chats.jsonl --steps 1 --save-dtype published", "two")
    job.run(f"sft --model one --data chats.jsonl --steps 1 {LORA} --merge-lora --save-dtype float16", "three")
    assert job.call("export --model three --output out") == 0
    folders = ("one/model", "two/model", "three/merged", "out")
    assert [stored_types(job.path / name) for name in folders] == [{"float32"}, {"bfloat16"}, {"float16"}, {"bfloat16"}]


@pytest.mark.parametrize("flags", ["--lr 0.02", LORA])
def test_a_kept_checkpoint_exports_as_a_run_that_ended_there(job, flags):
    job.run(f"sft --data chats.jsonl {flags} --steps 4 --save-every 1 --keep-checkpoints 3", "long")
    assert sorted(path.name for path in (job.path / "long/checkpoints").iterdir()) == ["step-2", "step-3", "step-4"]
    job.run(f"sft --data chats.jsonl {flags} --steps 2", "short")
    for model, output in (("long/checkpoints/step-2", "a"), ("short", "b")):
        assert job.call(f"export --model {model} --output {output}") == 0, job.stderr
    assert (job.path / "a/model.safetensors").read_bytes() == (job.path / "b/model.safetensors").read_bytes()
    assert not list(job.path.glob(".*"))


def test_an_export_replaces_nothing(job):
    (job.path / "mine").mkdir()
    job.write("mine/notes.txt", "keep")
    for output in ("mine", "mine/notes.txt", job.model):
        assert "replaces nothing" in job.error(f"export --output {output}")
    assert "cannot load" in job.error("export --model mine --output new")
    assert (job.path / "mine/notes.txt").read_text() == "keep" and not (job.path / "new").exists()


def test_the_loss_is_that_of_stock_transformers(job):
    job.run(f"sft --data chats.jsonl {LORA} --steps 2")
    model, tokenizer, total, count = adapted(job.model, "run/model"), tiny.tokenizer(), 0, 0
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat["messages"][:1], add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(chat["messages"][1]["content"]), 2]
        total, count = total - reply_logprob(model, prompt, reply).item(), count + len(reply)
    for cut in ("", "--micro-batch-tokens 9"):
        result = measured(job, f"--model run --data chats.jsonl {cut}")
        assert (result["loss"], result["tokens"], result["records"]) == (pytest.approx(total / count), count, 6)
    assert isograd.eval(model="run", data=CHATS)["loss"] == pytest.approx(total / count)
    assert {path.name for path in job.path.iterdir() if path.is_dir()} <= {"run", "__pycache__"}


def test_the_loss_of_pairs_is_the_runs_own(job):
    rows = job.run(f"dpo --data pairs.jsonl --eval-data pairs.jsonl {LORA} --steps 2 --beta 0.3")
    result = measured(job, f"--model run --data pairs.jsonl --reference {job.model} --beta 0.3")
    assert result["loss"] == pytest.approx(rows[-1]["eval_loss"], rel=1e-4)


def test_pass_at_k_is_the_mean_over_all_subsets_of_k_samples(model_dir):
    seen = []

    def is_even(prompts, completion_ids):
        rewards = [float(ids[0] % 3 == 0) for ids in completion_ids]
        seen.extend(zip(prompts, rewards, strict=True))
        return rewards

    result = isograd.eval(model=model_dir, data=PROMPTS, reward=is_even, samples=6, max_new_tokens=2)
    groups = [[reward for prompt, reward in seen if prompt == record["prompt"]] for record in PROMPTS]
    assert [len(group) for group in groups] == [6] * 4 and 0 < result["reward"] < 1
    for k in (1, 2, 4, 6):
        assert result[f"pass@{k}"] == pytest.approx(fmean(max(some) for x in groups for some in combinations(x, k)))
    assert result["reward"] == pytest.approx(result["pass@1"])


def test_one_sample_is_greedy_as_in_a_run(job):
    line = "--data prompts.jsonl --reward spread.py:f --max-new-tokens 4"
    (row,) = job.run(f"grpo {line} --eval-data prompts.jsonl --steps 1")
    assert measured(job, line)["reward"] == row["initial_eval_reward"]


@pytest.mark.slow
def test_an_agent_is_evaluated(model_dir):
    import httpx

    def agent(record, base_url, api_key):
        if record["answer"] is None:
            raise RuntimeError("the environment is down")
        body = {"model": "policy", "messages": [{"role": "user", "content": "Hi"}]}
        httpx.post(f"{base_url}/chat/completions", json=body, headers={"Authorization": f"Bearer {api_key}"})
        return record["answer"]

    data = [{"answer": answer} for answer in (1.0, 0.5, None, 1.0)]
    result = isograd.eval(model=model_dir, data=data, agent=agent, samples=2, max_new_tokens=2)
    assert (result["reward"], result["pass@2"], result["failed_frac"]) == (pytest.approx(2.5 / 4), 0.5, 0.25)
    with pytest.raises(isograd.InputError, match="the environment is down"):
        isograd.eval(model=model_dir, data=data[2:3], agent=agent)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--samples 4", "samples applies only with reward"),
        ("--reward exact_match --samples 4 --temperature 0", "all samples of a prompt are the same"),
        ("--data pairs.jsonl", "Pairs need --reference"),
        ("--method reward", "is no reward model"),
        ("--method dpo", "needs reference"),
        ("--activation-checkpointing", "only in training"),
        ("--reward exact_match --top-p 0.5", "top_p applies only with a temperature above 0"),
    ],
)
def test_an_evaluation_ignores_no_option(job, flags, message):
    assert job.call(f"eval --data chats.jsonl {flags}") == 2 and message in job.stderr


def test_chat_says_what_generate_says(job, monkeypatch):
    job.run(f"sft --data chats.jsonl {LORA} --steps 2")
    model, tokenizer = adapted(job.model, "run/model"), tiny.tokenizer()

    def generated(*texts):
        roles = ["system", *["user", "assistant"] * 2]
        messages = [{"role": role, "content": text} for role, text in zip(roles, ["Be", *texts], strict=False)]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ids = model.generate(input_ids=prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True)

    first = generated("Say")
    monkeypatch.setattr("sys.stdin", io.StringIO("Say\n\nMore\n/reset\nMore\n"))
    assert job.call("chat --model run --system Be --max-new-tokens 5") == 0
    assert job.stdout == f"{first}\n{generated('Say', first, 'More')}\n{generated('More')}\n"

    chat = isograd.chat(model="run", system="Be", max_new_tokens=5)
    with pytest.raises(isograd.InputError, match="outgrown"):
        chat.say("x" * 600)
    assert chat.say("Say") == first and len(chat.messages) == 3


def test_a_star_import_leaves_pythons_eval():
    names = {}
    exec("from isograd import *", names)
    assert "export" in names and "eval" not in names


def test_a_reward_model_has_no_loss_on_text(job, recwarn):
    job.run(f"reward --data pairs.jsonl {LORA} --steps 1")
    assert not any("unexpected adapter keys" in str(x) for x in recwarn)
    assert job.call("eval --model run --data chats.jsonl --method sft") == 2 and "writes no text" in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "kept"), [("--chat-template other.jinja", {"merges.txt"}), ("--tokenizer other", set())]
)
def test_the_files_of_the_base_do_not_contradict_an_adapters_tokenizer(job, flag, kept):
    job.model = tiny.save(job.path / "base")
    side_files = {job.write(f"base/{name}", "{}")[5:] for name in ("chat_template.json", "merges.txt")}
    job.write("other.jinja", tiny.CHATML + "!")
    tiny.tokenizer(merges=[("a", "b")]).save_pretrained("other")
    job.run(f"sft --data chats.jsonl {LORA} --steps 1 --merge-lora {flag}")
    for folder in (isograd.export(model="run", output="out"), job.path / "run/merged"):
        assert {file.name for file in folder.iterdir()} & side_files == kept


def test_an_adapter_needs_its_own_base(job):
    job.model = tiny.save(job.path / "base")
    job.run(f"sft --data chats.jsonl {LORA} --steps 1 --save-every 1")
    assert job.call("chat --model run/checkpoints/step-1") == 2 and "with isograd export" in job.stderr
    shutil.rmtree(job.model)
    assert "Put its new place under base_model_name_or_path" in job.error("export --model run")
    tiny.save(job.model, seed=1)
    assert "not the model that the run began with" in job.error("export --model run/checkpoints/step-1")
