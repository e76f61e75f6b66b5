"""--chat-template and --template-options, from the command line to the export."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from chats import turns
from transformers import AutoTokenizer

import isograd
from isograd.templates.source import replace_template

MOODY = tiny.CHATML.replace("assistant\n{% endif", "assistant\n{% if calm is false %}!{% endif %}{{ mood }}{% endif")
SFT = "sft --data d.jsonl --batch-size 1 --lr 1e-2"


@pytest.fixture
def cli(cli):
    cli.write("moody.jinja", MOODY)
    cli.write("d.jsonl", [{"messages": turns("hi", "abc")}])
    return cli


def shown(cli, options):
    assert cli.call(f"inspect --data d.jsonl {options}") == 0, cli.stderr
    return cli.stdout


def test_inspect_shows_the_template_its_options_and_the_stop_tokens(cli):
    cli.model = shutil.copytree(cli.model, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    text = shown(cli, "--chat-template moody.jinja --template-options calm=false mood=glum")
    assert "<|start|>assistant\n!glum⟦abc<|end|>⟧" in text
    assert 'Chat template: moody.jinja, with calm=false mood="glum".' in text
    assert "stop on: <|end|> (2)." in text


def test_inspect_gives_a_notice_once_with_its_first_record(cli):
    named = {"messages": [*turns("hi"), {"role": "assistant", "content": "abc", "sent": "noon"}]}
    cli.write("d.jsonl", [{"messages": turns("hi", "abc")}, named, named])
    shown(cli, "")
    (note,) = [line for line in cli.stderr.splitlines() if line.startswith("note:")]
    assert "leaves out the key sent" in note
    assert note.endswith("(first at d.jsonl, line 2)")


@pytest.mark.parametrize("options", ["{calm: false, mood: 7}", "[calm=False, mood=7]"])
def test_options_in_a_yaml_file(cli, options):
    cli.write("run.yaml", f"chat_template: moody.jinja\ntemplate_options: {options}")
    assert "assistant\n!7⟦abc" in shown(cli, "--config run.yaml")


def test_a_records_own_options_win(cli):
    prompt = {"prompt": turns("hi")}
    cli.write("d.jsonl", [prompt | {"chat_template_kwargs": {"mood": "glad"}}, prompt])
    text = shown(cli, "--chat-template moody.jinja --template-options calm=false mood=glum")
    assert text.index("assistant\n!glad") < text.index("assistant\n!glum")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--chat-template absent.jinja", "cannot read absent.jinja"),
        ("--chat-template broken.jinja", "broken.jinja, line 2: not valid Jinja"),
        ("--chat-template prose.jinja", "never reads `messages`"),
        ("--chat-template template.json", "is JSON"),
        ("--chat-template moody.jinja --template-options moood=1", "never reads the option moood. Did you mean mood?"),
        ("--template-options add_generation_prompt=true", "isograd sets it"),
        ("--template-options self=1", "isograd sets it"),
        ("--template-options mood", "expected KEY=VALUE"),
    ],
)
def test_bad_templates_and_options(cli, options, message):
    cli.write("broken.jinja", "{{ messages }}\n{% for %}")
    cli.write("prose.jinja", "chatml")
    cli.write("template.json", json.dumps({"chat_template": MOODY}))
    assert message in cli.error(f"{SFT} {options}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.jinja").write_text(MOODY + "\n{# é #}", encoding, newline="\r\n")
    tokenizer = tiny.tokenizer()
    replace_template(tokenizer, str(tmp_path / "a.jinja"))
    assert tokenizer.chat_template == MOODY + "\n{# é #}"


def test_the_export_gets_the_template_and_the_callers_tokenizer_does_not(cli):
    tokenizer = tiny.tokenizer()
    result = isograd.sft(
        model=tiny.model(),
        tokenizer=tokenizer,
        data="d.jsonl",
        chat_template=Path("moody.jinja"),
        template_options={"calm": False},
        output="run",
        steps=1,
    )
    exported = AutoTokenizer.from_pretrained(result.folder / "model")
    assert exported.chat_template.endswith(MOODY)
    assert exported.apply_chat_template(turns("hi"), add_generation_prompt=True, tokenize=False).endswith("\n!")
    assert tokenizer.chat_template == tiny.CHATML


@pytest.mark.slow
def test_a_resume_needs_the_same_template_and_options_wherever_the_file_is(cli):
    line = f"{SFT} --chat-template moody.jinja --template-options calm=false mood=no"
    cli.run(f"{line} --steps 1 --save-every 1")
    cli.run("sft --resume --steps 2")
    resume = "sft --resume --steps 3 --output run"
    assert "--template-options was" in cli.error(f"{resume} --template-options calm=true mood=no")
    cli.write("other.jinja", MOODY.replace("!", "?"))
    assert "chat template has changed" in cli.error(f"{resume} --chat-template other.jinja")

    straight = cli.run(f"{line} --steps 3", "straight")
    Path("moody.jinja").rename("moved.jinja")
    resumed = cli.run("sft --resume --steps 3 --chat-template moved.jinja")
    assert [row["loss"] for row in resumed] == [row["loss"] for row in straight]
