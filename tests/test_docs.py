"""The docs' programs and opening commands run on a tiny model, their other commands parse, and their links are right.

A Python block whose first line is a comment such as `# agent.py` is a file, and a command on its page must use it.
test_job/test_tutorial.py runs the tutorial, and test_train/test_new_method.py the examples of CONTRIBUTING.md.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import calculator
import pytest
import tasks
import tiny
from manual import ROOT, blocks, commands
from runs import TORCHRUN

from isograd.cli import main, parse

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
RUN_BY_OTHER_TESTS = ["CONTRIBUTING.md", "docs/tutorial.md", "docs/server.md"]

QUESTION = [{"role": "user", "content": "2 + 3?"}]
DATA = {
    "chats.jsonl": [{"messages": [*QUESTION, {"role": "assistant", "content": reply}]} for reply in ("5", "It is 5.")],
    "problems.jsonl": [{"prompt": QUESTION, "answer": 5}],
    "targets.jsonl": [{"prompt": QUESTION, "target": 5}],
    "questions.jsonl": [calculator.RECORD],
}
TRAINING_SCRIPT = """
import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained({model!r})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [torch.arange(3, 15).view(2, 6), torch.arange(20, 80).view(3, 20)]
for ids in batches:
    (model(input_ids=ids, labels=ids).loss / len(batches)).backward()
optimizer.step()
"""


def read(name, model):
    """A page, with the tiny model in place of those that it names."""
    return re.sub(f"{tiny.SMOL}|Qwen/Qwen3-0.6B", str(model), (ROOT / name).read_text())


def file_name(block):
    found = re.match(r"# (\w+\.py)\n", block)
    return found and found[1]


def programs(text):
    return [block for block in blocks(text, "python") if not file_name(block)]


def opening_commands(name, model):
    return commands(blocks(read(name, model), "sh")[0])


@pytest.fixture
def reader(cli):
    """A folder with the data files that the docs name."""
    for name, records in DATA.items():
        cli.write(name, records)
    return cli


def run_with_file(reader, page, name, model, options=""):
    """Write a page's file, run the command that uses it, and return the run's first row of metrics."""
    text = read(page, model)
    (source,) = [block for block in blocks(text, "python") if file_name(block) == name]
    reader.write(name, source)
    (words,) = [words for block in blocks(text, "sh") for words in commands(block) if f" {name}:" in " ".join(words)]
    assert main([*words[1:], *options.split(), "--steps", "1", "--output", "run"]) == 0
    return reader.rows("run/metrics.jsonl")[0]


@pytest.mark.parametrize(
    ("name", "index"),
    [
        (name, index)
        for name in (str(page.relative_to(ROOT)) for page in PAGES)
        for index in range(len(programs((ROOT / name).read_text())))
        if name not in RUN_BY_OTHER_TESTS
    ],
)
def test_a_program_runs(reader, name, index):
    exec(programs(read(name, reader.model))[index], {"__name__": "__main__"})


def test_no_python_block_goes_untested():
    texts = [page.read_text() for page in PAGES]
    assert {language for text in texts for language in re.findall(r"```(\w+)", text)} <= {"python", "sh", "text"}
    files = [file_name(block) for text in texts for block in blocks(text, "python")]
    assert sorted(filter(None, files)) == ["agent.py", "counter.py", "focal.py", "my_reward.py"]  # each has its test


def test_the_loss_trains(reader):
    row = run_with_file(reader, "docs/library.md", "focal.py", reader.model)
    assert row["loss"] == row["focal"] > row["doubt"] > 0


def test_the_reward_trains(reader):
    row = run_with_file(reader, "docs/rl.md", "my_reward.py", reader.model, "--max-new-tokens 48")
    mentions = ["5" in sample["completion"] for sample in reader.rows("run/samples.jsonl")]
    assert 0 < row["reward"] == pytest.approx(sum(mentions) / len(mentions))


def test_the_environment_trains(reader):
    model = reader.path / "with-tools"
    tiny.model(vocab_size=len(calculator.tokenizer())).save_pretrained(model)
    calculator.tokenizer().save_pretrained(model)
    row = run_with_file(reader, "docs/agents.md", "counter.py", model, "--max-new-tokens 3")
    assert (row["failed_frac"], row["reward"]) == (0, 0)
    prompt_ids = reader.rows("run/samples.jsonl")[0]["calls"][0]["prompt_ids"]
    assert re.search(r"tools\nadd .* Reach 5\.", calculator.tokenizer().decode(prompt_ids), re.DOTALL)


@pytest.mark.slow
def test_the_agent_trains(reader, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "unset://")  # the client must never fall back on its maker's service
    row = run_with_file(reader, "docs/agents.md", "agent.py", reader.model, "--max-new-tokens 3")
    assert (row["failed_frac"], row["turns"]) == (0, 2)


@pytest.mark.parametrize(
    "name", ["README.md", "docs/data.md", "docs/training.md", "docs/rl.md", "docs/runs.md", "docs/viewer.md"]
)
def test_the_opening_commands_run(reader, name):
    ours = [words[1:] for words in opening_commands(name, reader.model) if words[0] not in ("pip", "echo")]
    assert ours
    for arguments in ours:
        assert main(arguments) == 0


@pytest.mark.slow
def test_the_opening_example_of_agents_runs(reader):
    ((_, script),) = opening_commands("docs/agents.md", None)
    model = tasks.save_model(reader.path / "with-tools")
    program = f"import train; train.main({str(model)!r}, warm_steps=1, steps=1)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str((ROOT / script).parent), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.splitlines() == [
        f"Held-out reward of {name}: 0.00 before, 0.00 after" for name in ("office", "lights")
    ]


def test_the_opening_command_of_install_runs(capsys):
    _, (_, *arguments) = opening_commands("docs/install.md", None)
    with pytest.raises(SystemExit, match=r"^0$"):
        sys.exit(main(arguments))
    assert "grpo" in capsys.readouterr().out


@pytest.mark.slow
def test_the_opening_command_of_scaling_runs(reader):
    (words,) = opening_commands("docs/scaling.md", reader.model)
    assert words[:4] == ["torchrun", "--standalone", "--nproc-per-node", "2"]
    subprocess.run([sys.executable, *TORCHRUN, *words[4:]], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    assert len(list(Path("runs").glob("sft-*/model/config.json"))) == 1


@pytest.mark.slow
def test_the_opening_command_of_audit_runs(reader, monkeypatch, capsys):
    reader.write("train.py", TRAINING_SCRIPT.format(model=str(reader.model)))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (words,) = opening_commands("docs/audit.md", reader.model)
    assert main(words[1:]) == 1
    assert "mean_of_means" in capsys.readouterr().out


@pytest.mark.slow
def test_the_server_starts_and_answers_its_program(reader, monkeypatch):
    (words,) = opening_commands("docs/server.md", reader.model)
    words[words.index("--port") + 1] = "0"  # any free port
    monkeypatch.delenv("ISOGRAD_API_KEY", raising=False)
    server = subprocess.Popen(
        [sys.executable, "-m", *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        address = next(found[0] for line in server.stdout if (found := re.search(r"http://127.0.0.1:\d+", line)))
        monkeypatch.setenv("TINKER_BASE_URL", address)
        monkeypatch.setenv("TINKER_API_KEY", Path("isograd-state/api-key").read_text().strip())
        (program,) = programs(read("docs/server.md", reader.model))
        exec(program, names := {})
        assert 0 < names["reply"].usage.completion_tokens <= 32
    finally:
        server.terminate()
        server.communicate()


def test_every_command_is_accepted(cli):
    (cli.path / "examples").symlink_to(ROOT / "examples")
    (cli.path / "runs/a").mkdir(parents=True)
    lines = [words for page in PAGES for block in blocks(page.read_text(), "sh") for words in commands(block)]
    ours = [words[words.index("isograd") + 1 :] for words in lines if "isograd" in words and "--help" not in words]
    assert len(ours) > 25
    for arguments in ours:
        for name in ("run.yaml", "runs/a/config.yaml"):
            cli.write(name, "model: m\ndata: d.jsonl" + "\nreward: math" * (arguments[0] == "grpo"))
        assert parse(arguments)[0] == arguments[0]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path) if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_paths_that_a_page_names_exist(page):
    """A path starts at the root of the repository, or at that of the package."""
    starts = [ROOT, ROOT / "src/isograd"]
    folders = ["src", "tests", "docs", "examples", "benchmarks", "checks", "tools"]
    folders += [folder.name for folder in starts[1].iterdir() if folder.is_dir() and folder.name != "runs"]
    # Elsewhere runs/NAME is a user's run folder, so only its modules are checked.
    pattern = rf"(?<![\w/.-])(?:(?:{'|'.join(folders)})/[\w/.-]*(?:\.py|\.md|\.yaml|\.json|/)|runs/\w+\.py)(?![\w*])"
    paths = re.findall(pattern, page.read_text())
    assert [path for path in paths if not any((start / path).exists() for start in starts)] == []


def test_the_pages_that_the_code_names_exist():
    files = [ROOT / "Makefile", ROOT / "pyproject.toml"]
    for folder in ("src", "tests", "examples", "benchmarks", "checks", "tools"):
        files += (ROOT / folder).rglob("*.py")
    mentions = [(file, page) for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())]
    assert [f"{file.relative_to(ROOT)}: {page}" for file, page in mentions if not (ROOT / page).exists()] == []
