"""No file that a run reads can run code or grant trust, and no secret or control character gets out."""

import base64
import http.server
import os
import pickle
import threading
from pathlib import Path

import pytest
import torch
import yaml
from runs import RL, tree, write_files
from torch.distributed.checkpoint import BytesStorageMetadata

import isograd
from isograd.cli import main, parse

SFT = "sft --data d.jsonl --batch-size 4 --steps 1 --save-every 1"
INDEX = Path("run/checkpoints/step-1/.metadata")


@pytest.fixture
def cli(cli):
    return write_files(cli)


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def plant_in_the_index():
    INDEX.write_bytes(pickle.dumps(Marker()))


def plant_in_place_of_a_tensor():
    """torch unpickles an entry that the index calls bytes."""
    index = pickle.loads(INDEX.read_bytes())
    torch.save(Marker(), file := INDEX.with_name("other.distcp"))
    place, stored = next((place, stored) for place, stored in index.storage_data.items() if "weights" in place.fqn)
    stored.relative_path, stored.offset, stored.length = file.name, 0, file.stat().st_size
    index.state_dict_metadata[place.fqn] = BytesStorageMetadata()
    index.storage_data[type(place)(place.fqn)] = stored
    INDEX.write_bytes(pickle.dumps(index))


def plant_in_the_round():
    torch.save(Marker(), INDEX.with_name("round.pt"))


@pytest.mark.parametrize("plant", [plant_in_the_index, plant_in_place_of_a_tensor, plant_in_the_round])
def test_a_checkpoint_runs_no_code(cli, plant):
    cli.run(SFT)
    plant()
    assert "is damaged" in cli.error("sft --resume --steps 2 --output run")
    assert "is damaged" in cli.error("export --model run/checkpoints/step-1 --output out")
    assert not Path("ran").exists()


def test_trust_comes_only_from_the_caller(cli):
    cli.run(f"{SFT} --trust-remote-code")
    stored = Path("run/config.yaml")
    assert "trust_remote_code" not in stored.read_text()
    stored.write_text(stored.read_text() + "trust_remote_code: true\n")
    for line in ("sft --resume --output run", "sft --config run/config.yaml --output again"):
        assert not parse(line.split())[1].trust_remote_code
        assert parse([*line.split(), "--trust-remote-code"])[1].trust_remote_code
    own = cli.write("own.yaml", "model: m\ndata: d.jsonl\ntrust_remote_code: true")
    assert parse(["sft", "--config", own])[1].trust_remote_code


def test_a_resume_takes_no_code_from_a_file_that_others_can_write(cli):
    cli.run(f"grpo {RL} --steps 1 --save-every 1")
    os.chmod("run/config.yaml", 0o666)
    assert "Give --reward yourself" in cli.error("grpo --resume --steps 2 --output run")
    assert cli.call("export --model run/checkpoints/step-1 --output out") == 0
    assert len(cli.run("grpo --resume --steps 2 --reward rewards.py:trl_style")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("password", ["hunter2", "hun/ter@2#?", "hunter%402"])
def test_the_samplers_password_goes_to_the_sampler_alone(cli, password):
    logins = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            self.send_response(200 if self.path == "/v1/models" else 404)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "model"}]}')

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{proxy.server_port}"
        said = cli.error(f"grpo {RL} --output run --sampler-url http://me:{password}@{address}")
        proxy.shutdown()
    assert set(logins) == {"me:" + password.replace("%40", "@")}
    assert yaml.safe_load(Path("run/config.yaml").read_text())["sampler_url"] == [f"http://{address}"]
    assert "hun" not in said and not any(password.encode() in content for content in tree(Path("run")).values())


def test_a_python_call_escapes_what_it_quotes_from_data(cli):
    with pytest.warns(isograd.Notice, match=r"id\\u001b\[2J"):
        isograd.sft(model=cli.model, data=[{"text": "a", "id\x1b[2J": 1}], dry_run=True)
    with pytest.raises(isograd.InputError, match=r"body\\u001b\[2J"):
        isograd.sft(model=cli.model, data=[{"body\x1b[2J": "a"}], dry_run=True)


@pytest.mark.parametrize(
    "twice", ["--agent a.py:A --agent b.py:B", "--lr=1 --lr 2", "--shard --no-shard", "--config a.yaml --config b.yaml"]
)
def test_an_option_that_takes_one_value_is_refused_with_two(capsys, twice):
    assert main(["grpo", "--model", "m", "--data", "d", *twice.split()]) == 2
    assert f"{twice.split()[0].partition('=')[0]} is given twice" in capsys.readouterr().err
