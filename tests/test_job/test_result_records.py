"""A result carries how it was trained, and every command then uses that model with no flag repeated."""

import json
import os
import shutil

import pytest
import tiny
import torch
import yaml
from job import CHATS, PAIRS, SAMPLING, logits, stock, write_all
from transformers import AutoTokenizer

import isograd
from isograd.config.options.serve import ServeConfig
from isograd.core.ranks import Ranks
from isograd.engine.build import Loader
from isograd.loading.template_defaults import set_template_defaults
from isograd.server.backend.shared_model import SharedModel

SFT = "sft --data chats.jsonl --lr 0.02 --steps 2"
QLORA = f"{SFT} --eval-data chats.jsonl --lora-rank 2 --quantize nf4"
BRIEF = "{% if brief %}<|start|>Be brief<|end|>{% endif %}" + tiny.CHATML
QUESTION = CHATS[0]["messages"][:1]


@pytest.fixture
def job(cli):
    write_all(cli)
    cli.write("brief.jinja", BRIEF)
    cli.model = tiny.save(cli.path / "base")
    return cli


def loss(model, **options):
    return isograd.eval(model=model, data=CHATS, **options)["loss"]


def copied_out(run, name="model"):
    """A result that has left its run folder."""
    shutil.copytree(f"{run}/{name}", "copy")
    return "copy"


def without_record(job, run):
    """As run format 1 left it."""
    for file in (job.path / run).glob("*/isograd.json"):
        file.unlink()
    file = job.path / run / "config.yaml"
    file.write_text(file.read_text().replace("format_version: 3", "format_version: 1"))
    return run


def located(job, where):
    return copied_out("run") if where == "copied" else without_record(job, "run")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["copied", "format 1"])
def test_the_quantisation_is_carried_on(job, where):
    trained = pytest.approx(job.run(f"{QLORA} --merge-lora")[-1]["eval_loss"], rel=1e-5)
    model = located(job, where)
    assert loss(model) == trained != loss(model, quantize="none")
    assert loss("run/merged") == trained and loss(isograd.export(model=model, output="out")) == trained
    for name, flags in (("on", ""), ("whole", "--lora-rank 0")):
        assert job.run(f"{SFT} --model {model} {flags}", name)[0]["loss"] == trained
    assert yaml.safe_load((job.path / "on/config.yaml").read_text())["quantize"] == "nf4"
    assert "export --quantize none" in job.error(f"{SFT} --model {model} --lora-rank 0 --quantize none")

    config = ServeConfig(model=model)
    served = SharedModel(config, Loader(config, Ranks())).model.module
    torch.testing.assert_close(logits(served), logits(stock("out")), atol=1e-4, rtol=0)
    replies = [isograd.chat(model=name, max_new_tokens=12).say("Say") for name in (model, "out")]
    assert replies[0] == replies[1] != isograd.chat(model=model, max_new_tokens=12, quantize="none").say("Say")
    (row,) = job.run(
        f"distill --model out --teacher {model} --data prompts.jsonl --max-new-tokens 4 --steps 1", "pupil"
    )
    assert row["loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_a_quantisation_that_was_not_stated_spares_the_other_models(job):
    rows = job.run("dpo --data pairs.jsonl --eval-data pairs.jsonl --lr 0.02 --steps 2 --lora-rank 2 --quantize nf4")
    measured = isograd.eval(model="run", reference=job.model, data=PAIRS)
    assert measured["loss"] == pytest.approx(rows[-1]["eval_loss"], rel=1e-5)

    isograd.export(model="run", output="out")
    line = "distill --model run --teacher out --data prompts.jsonl --max-new-tokens 4 --lr 0 --save-every 1 --steps 1"
    job.run(line, "spared")
    assert [row["loss"] for row in job.run(f"{line} --steps 2 --resume", "spared")] == pytest.approx([0, 0], abs=1e-6)
    for name, flags in (("stated", "--quantize nf4"), ("asked", "--quantize-others")):
        assert job.run(f"{line} {flags}", name)[0]["loss"] > 1e-3


def test_a_checkpoint_the_best_model_and_a_callers_model_are_quantised_as_trained(job):
    options = {"lora_rank": 2, "quantize": "int8", "eval_data": CHATS, "lr": 0.02, "steps": 1}
    result = isograd.sft(model=job.model, data=CHATS, save_every=1, keep_best="eval_loss", output="run", **options)
    trained = pytest.approx(result.metrics[-1]["eval_loss"], rel=1e-5)
    assert loss(copied_out("run", "best")) == trained != loss("copy", quantize="none")
    assert loss(isograd.export(model="run/checkpoints/step-1", output="out")) == trained
    returned = isograd.sft(model=stock(job.model), data=CHATS, **options).model
    torch.testing.assert_close(logits(returned), logits(stock("out")), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_reward_model_scores_as_it_was_trained(job):
    flags = "--lora-rank 2 --quantize nf4 --chat-template brief.jinja --template-options brief=true"
    job.run(f"reward --data pairs.jsonl --lr 0.02 --steps 2 {flags}")
    isograd.export(model="run", output="out")
    line = f"grpo {SAMPLING.replace('--reward spread.py:f', '')} --steps 1"
    rewards = [job.run(f"{line} --reward {name}", f"by-{name}")[0]["reward"] for name in (copied_out("run"), "out")]
    assert rewards[0] == pytest.approx(rewards[1], rel=1e-4)

    # The export is a classifier, whose files hold no head for tokens.
    job.model = tiny.save(job.path / "untied", tie_word_embeddings=False)
    job.run("reward --data pairs.jsonl --steps 1", "whole")
    rows = job.run("reward --model whole --data pairs.jsonl --eval-data pairs.jsonl --lora-rank 2 --steps 1", "on")
    shutil.copy("whole/model/config.json", "config.json")
    shutil.copy("config.json", "whole/model")  # so that its fingerprint is computed anew
    assert isograd.eval(model="on", data=PAIRS)["loss"] == pytest.approx(rows[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("where", ["copied", pytest.param("format 1", marks=pytest.mark.slow)])
@pytest.mark.parametrize("lora", ["", pytest.param("--lora-rank 2", marks=pytest.mark.slow)])
def test_the_template_options_are_carried_on(job, where, lora):
    rows = job.run(f"{SFT} {lora} --eval-data chats.jsonl --chat-template brief.jinja --template-options brief=true")
    trained, model = pytest.approx(rows[-1]["eval_loss"], rel=1e-5), located(job, where)
    if where == "format 1":
        job.write("run/model/chat_template.jinja", BRIEF)
    assert loss(model) == trained != loss(model, template_options={"brief": False})
    assert loss(model, chat_template="brief.jinja") == trained
    assert loss(model, chat_template=job.write("plain.jinja", tiny.CHATML)) != trained
    assert ServeConfig(model=model).template_options == {"brief": True}

    assert job.run(f"{SFT} --model {model}", "next")[0]["loss"] == trained
    tokenizer = AutoTokenizer.from_pretrained(isograd.export(model="next", output="out"))
    for given, shown in (({}, {"brief": True}), ({"brief": False}, {})):
        expected = tiny.tokenizer(BRIEF).apply_chat_template(QUESTION, tokenize=False, **shown)
        assert tokenizer.apply_chat_template(QUESTION, tokenize=False, **given) == expected
    assert tokenizer.chat_template.count("as trained") == 1


def test_a_result_has_no_default_that_its_run_went_without(job):
    job.run(f"{SFT} --chat-template brief.jinja --template-options brief=true")
    job.write("both.jinja", "{{ mark }}" + BRIEF)
    line = f"{SFT} --model run --eval-data chats.jsonl --chat-template both.jinja --template-options mark=x"
    trained = job.run(line, "next")[-1]["eval_loss"]
    assert loss(isograd.export(model="next", output="out")) == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize("value", [False, None, -1e-7, "a'b\"\\n\n%} {{ é😀\x85", [1, {"k": {"j": None}}]], ids=ascii)
@pytest.mark.parametrize("name", ["style", "bos_token", "documents"])
def test_a_default_renders_as_the_option_does(name, value):
    if name == "documents":
        value = [{"text": value}]
    template = "  {% macro show() %}{{ NAME | tojson }}{% endmacro %}\n\n{{ show() }}".replace("NAME", name)
    expected = tiny.tokenizer(template).apply_chat_template(QUESTION, tokenize=False, **{name: value})
    tokenizer = set_template_defaults(tiny.tokenizer({"default": template}), {name: "earlier", "unread": 1})
    assert set_template_defaults(tokenizer, {name: value}).apply_chat_template(QUESTION, tokenize=False) == expected


@pytest.mark.slow
@pytest.mark.parametrize("where", ["copied", "format 1"])
@pytest.mark.parametrize("stages", [1, 2])
def test_an_adapter_is_refused_on_a_changed_base_wherever_it_is_named(job, where, stages):
    job.run(f"{SFT} --lora-rank 2", "run" if stages == 1 else "first")
    if stages == 2:
        job.run(f"{SFT} --model first")
    model = located(job, where)
    before = loss(model)
    tiny.save(job.model, seed=1)
    for line in (
        f"export --model {model}",
        f"{SFT} --model {model}",
        f"{SFT} --model {model} --lora-rank 0",
        f"dpo --data pairs.jsonl --reference {model}",
    ):
        assert "is not the model that the adapter" in job.error(line)
    with pytest.raises(isograd.InputError, match="was trained on: its weight"):
        isograd.chat(model=model)
    tiny.model().save_pretrained(job.model.with_name("moved"), max_shard_size="5KB")
    file = job.path / ("copy" if where == "copied" else "run/model") / "adapter_config.json"
    file.write_text(file.read_text().replace(str(job.model), str(job.model.with_name("moved"))))
    assert loss(model) == before


@pytest.mark.parametrize("where", ["copied", "format 1"])
def test_a_base_with_another_configuration_is_another_base(job, where):
    job.run(f"{SFT} --lora-rank 2")
    tiny.save(job.model, rms_norm_eps=0.1)
    assert "its rms_norm_eps was" in job.error(f"export --model {located(job, where)}")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_returned_model_keeps_its_template_and_its_options(job, lora_rank):
    template = {"chat_template": "brief.jinja", "template_options": {"brief": True}}
    result = isograd.sft(model=stock(job.model), data=CHATS, lr=0.02, lora_rank=lora_rank, output="run", **template)
    assert loss(result.model) == pytest.approx(loss(result), rel=1e-5)
    assert loss(result.model, template_options={"brief": False}) != pytest.approx(loss(result), rel=1e-3)


def test_none_leaves_an_option_to_the_result(job):
    job.run(QLORA)
    assert loss("run", quantize=None, template_options=None) == loss("run") != loss("run", quantize="none")


def test_a_base_that_was_saved_inside_its_adapter_moves_with_it(job):
    result = isograd.sft(model=tiny.model(seed=3), tokenizer=tiny.tokenizer(), data=CHATS, lora_rank=2, output="run")
    before = loss(result)
    shutil.move("run/model", "moved")
    assert loss("moved") == before


def test_the_published_type_needs_no_earlier_stage(job):
    job.model = tiny.save(job.path / "half", dtype=torch.bfloat16)
    job.run(SFT)
    copied_out("run")
    shutil.rmtree("run"), shutil.rmtree("half")
    assert stock(isograd.export(model="copy", output="out"), "auto").dtype == torch.bfloat16


@pytest.mark.parametrize("has_record", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_does_not_stand_for_a_model_from_before_its_last_steps(job, has_record):
    job.run(f"{SFT} --save-every 1")
    shutil.copytree("run/model", "early")

    def interrupt(step):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        isograd.sft(output="run", resume=True, steps=9, callbacks=[interrupt])
    if not has_record:
        os.remove("run/model/isograd.json")
        os.utime("run/model/config.json")  # as a copy of the folder may
    for line in ("export --model run", f"{SFT} --model run", "dpo --data pairs.jsonl --reference run"):
        assert "went on to step 3" in job.error(line) and "run/checkpoints/step-3" in job.stderr
    assert loss("run/model") == loss("early")
    job.run("sft --resume --steps 4")
    if not has_record:
        os.remove("run/model/isograd.json")
    assert loss("run") != loss("early")


def test_a_checkpoints_export_takes_no_trust_and_needs_no_reward_from_its_run(job):
    job.run(f"grpo {SAMPLING} --steps 1 --save-every 1 --trust-remote-code --chat-template brief.jinja")
    os.remove("spread.py"), os.remove("prompts.jsonl")
    assert job.call("export --model run/checkpoints/step-1 --output out") == 0, job.stderr

    job.write("brief.jinja", tiny.CHATML)
    assert "chat template is not the one" in job.error("export --model run/checkpoints/step-1")
    job.write("base/own.py", "import os\nos.mkdir('ran')")
    file = job.model / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"model_type": "own", "auto_map": {"AutoConfig": "own.A"}})
    )
    assert "pass --trust-remote-code" in job.error("export --model run/checkpoints/step-1")
    assert not (job.path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "says how the model was trained"),
        ("[]", "says how the model was trained"),
        ('{"format_version": 3}', "from another isograd"),
        ('{"format_version": 1, "quantize": "nf3"}', "cannot read quantize in"),
    ],
)
def test_a_damaged_record_is_refused(job, text, message):
    job.write("base/isograd.json", text)
    assert message in job.error(SFT) and "isograd.json" in job.stderr
