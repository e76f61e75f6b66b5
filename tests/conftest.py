import gc
import json
from pathlib import Path

import pytest
import tiny
import torch
from command_lines import with_overrides
from hypothesis import HealthCheck, settings

from isograd import LanguageModel, read_run
from isograd.cli import main
from isograd.engine.memory.layouts import layouts
from isograd.train.setup import memory_plan

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models gain nothing from more, and forked ranks need it


def pytest_addoption(parser):
    default = Path(__file__).parent / "data" / "reference-vectors.json"
    parser.addoption("--vectors", default=str(default), help="a file of reference vectors to run")
    parser.addoption("--vllm", help="a real vllm executable, which the contract tests then use instead of the stand-in")
    parser.addoption("--compile", action="store_true", help="every LanguageModel is compiled. It takes much longer")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks the millions of objects that the imports have made


def pytest_sessionfinish():
    gc.unfreeze()  # extension modules report what is still alive at exit as a leak


@pytest.fixture(autouse=True, scope="session")
def own_cache_of_tokens(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOGRAD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def as_large_data(monkeypatch):
    """Call it, and every few characters of data are a chunk of the cache."""

    def switch_on(characters=1):
        monkeypatch.setattr("isograd.data.store.records.CHUNK_CHARACTERS", characters)
        monkeypatch.setattr("isograd.data.base.SMALL_CHUNKS", 1)

    return switch_on


@pytest.fixture(autouse=True)
def compiled_if_asked(request, monkeypatch):
    if request.config.getoption("--compile"):
        monkeypatch.setitem(LanguageModel.__init__.__kwdefaults__, "compile", True)
        torch.compiler.reset()  # or all tests' models would count towards one limit on graphs


@pytest.fixture(autouse=True)
def sharded_though_tiny(request, monkeypatch):
    """The planner would keep a tiny model whole on each rank, and then no test would meet FSDP."""
    if not request.node.get_closest_marker("free_layout"):
        monkeypatch.setattr(
            memory_plan, "layouts", lambda load, replicas, split, _: layouts(load, replicas, split, not replicas)
        )


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "llama")


class Workspace:
    """Runs the command line in this process, in a folder of its own."""

    def __init__(self, path, model, capsys):
        self.path, self.model, self._capsys = path, model, capsys

    def write(self, name, content):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (self.path / name).write_text(text)
        return name

    def call(self, line):
        self._capsys.readouterr()
        command, *rest = line.split()
        code = main(with_overrides([command, "--model", str(self.model), *rest]))
        self.stdout, self.stderr = self._capsys.readouterr()
        return code

    def run(self, line, output="run"):
        """The rows of metrics.jsonl."""
        assert self.call(f"{line} --output {output}") == 0, self.stderr
        return self.rows(f"{output}/metrics.jsonl")

    def error(self, line):
        assert self.call(line if "--output" in line else f"{line} --output failed") == 2, self.stderr
        assert "Traceback" not in self.stderr
        return self.stderr

    def episodes(self, run="run"):
        """The rows of samples.jsonl, with their whole prompts."""
        return list(read_run(self.path / run).episodes)

    def rows(self, name):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]


@pytest.fixture
def cli(tmp_path, model_dir, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path, model_dir, capsys)
