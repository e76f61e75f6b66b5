"""A result keeps its source's own config and tokenizer files, and changes in them only what training changed."""

import json

import pytest
import tiny
import torch
from job import CHATS, SAMPLING, logits, stock, write_all
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

import isograd
from checks.zoo.families import publish

TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def changes(source, result, name="config.json"):
    before, after = read(source, name), read(result, name)
    return {key: after.get(key) for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


@pytest.fixture
def job(cli):
    """Its model has files as transformers 4 wrote them."""
    write_all(cli)
    base = cli.model = tiny.save(cli.path / "base", dtype=torch.bfloat16)
    config = {key: x for key, x in read(base).items() if key not in ("rope_parameters", "dtype")}
    old = {"rope_theta": 500, "rope_scaling": None, "torch_dtype": "bfloat16", "transformers_version": "4.42.3"}
    special = {"pad_token": "<|pad|>", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    files = {
        "config.json": config | old,
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2, "transformers_version": "4.42.3"},
        "tokenizer_config.json": special | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHATML},
        "special_tokens_map.json": special,
        "eval_results.json": {"loss": 1},
    }
    for name, content in files.items():
        (base / name).write_text(json.dumps(content))
    (base / "chat_template.jinja").unlink()
    (base / "README.md").write_text("The base's scores")
    return cli


def same_bytes(source, result, names):
    return all((source / name).read_bytes() == (result / name).read_bytes() for name in names)


@pytest.mark.slow
def test_the_files_last_through_a_chain_of_stages(job):
    job.run("sft --data chats.jsonl --steps 1", "sft")
    job.run(f"grpo --model sft {SAMPLING} --steps 1 --lora-rank 2 --merge-lora", "grpo")
    out = isograd.export(model="grpo", output="out")
    assert same_bytes(job.model, out, ["generation_config.json", *TOKENIZER]) and not changes(job.model, out)
    assert {file.name for file in out.iterdir()} ^ {file.name for file in job.model.iterdir()} == {
        *("isograd.json", "eval_results.json")
    }
    assert "The base's scores" not in (out / "README.md").read_text()
    for name in ("sft/model", "grpo/merged", "grpo/model"):
        assert same_bytes(job.model, job.path / name, ["generation_config.json", *TOKENIZER])
    for name in ("sft/model", "grpo/merged"):
        assert changes(job.model, job.path / name) == {"torch_dtype": "float32"}


def test_a_new_template_goes_where_the_old_one_was(job):
    template = tiny.CHATML.replace("<|end|>", "<|pad|>")
    job.run(f"sft --data chats.jsonl --steps 1 --chat-template {job.write('other.jinja', template)}")
    out = isograd.export(model="run", output="out")
    assert changes(job.model, out, "tokenizer_config.json") == {"chat_template": template}
    assert changes(job.model, out, "generation_config.json") == {"eos_token_id": [2, 0]}
    assert same_bytes(job.model, out, ["tokenizer.json"]) and not (out / "chat_template.jinja").exists()


@pytest.mark.parametrize("is_saved", [False, True])
def test_new_tokens_change_only_the_entries_that_list_them(job, is_saved):
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<plan>"], "pad_token": "<blank>"})
    tokenizer.save_pretrained("grown")
    data = [{"prompt": "Go", "completion": "<plan>a"}]
    run = isograd.sft(model=job.model, tokenizer="grown" if is_saved else tokenizer, data=data, steps=1, lora_rank=2)
    out = isograd.export(model=run, output="out")
    assert changes(job.model, out) == {"vocab_size": tiny.VOCABULARY + 2}
    changed = changes(job.model, out, "tokenizer_config.json")
    assert changed.keys() == {"pad_token", "additional_special_tokens", "added_tokens_decoder"}
    reopened = AutoTokenizer.from_pretrained(out)
    assert reopened.encode("a<plan><blank>") == tokenizer.encode("a<plan><blank>") and reopened.pad_token == "<blank>"


def test_a_config_that_the_caller_changed_is_written_under_the_sources_keys(job):
    config = AutoConfig.from_pretrained(job.model)
    config.rope_parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}
    model = type(stock(job.model)).from_pretrained(job.model, config=config, dtype=torch.float32)
    result = isograd.sft(model=model, data=CHATS, steps=1).folder / "model"
    rope = {"rope_theta": 9.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    assert changes(job.model, result) == rope | {"torch_dtype": "float32"}
    torch.testing.assert_close(logits(stock(result)), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_a_wrapper_keeps_its_config_and_is_merged_alike_in_any_type(cli, family):
    cli.model, half = publish(family, cli.path / "published"), cli.path / "half"
    AutoModelForImageTextToText.from_pretrained(cli.model, dtype=torch.bfloat16).save_pretrained(half)
    (half / "config.json").write_text(json.dumps(read(half)))
    run = isograd.sft(model=half, data=[{"input_ids": [3, 4, 5, 6]}], steps=1, lora_rank=2, merge_lora=True).folder
    direct, through_float32 = (isograd.export(model=run / name, output=name) for name in ("model", "merged"))
    assert same_bytes(half, direct, ["config.json"]) and same_bytes(direct, through_float32, ["model.safetensors"])


def test_a_file_that_cannot_be_read_is_not_passed_over(job):
    (job.model / "tokenizer.json").write_text("{")
    assert "cannot load the tokenizer" in job.error("export")
    tiny.save(job.model)
    (job.model / "generation_config.json").write_text("{")
    assert "generation_config.json, which names the stop tokens" in job.error("sft --data chats.jsonl")
