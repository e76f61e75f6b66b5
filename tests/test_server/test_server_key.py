"""The key that the server makes for itself, and the accounts that it keeps out."""

import os
import re
import stat
import subprocess

import httpx
import pytest
from serving import Server, tinker

from isograd import InputError
from isograd.config.options.serve import ServeConfig
from isograd.server.key_file import read_or_make_key
from isograd.server.routes import create_app

OPEN_ROUTES = {"/health", "/api/v1/healthz"}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def server(model_dir, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ISOGRAD_API_KEY")
        with Server(model_dir, tmp_path_factory.mktemp("key") / "the user's state") as running:
            yield running


def test_the_printed_line_lets_the_tinker_sdk_in_and_no_log_holds_the_key(server):
    line = re.search(r"export .*", server.log.read_text())[0]
    shell = subprocess.run(["sh", "-c", f'{line}; echo "$TINKER_BASE_URL $TINKER_API_KEY"'], capture_output=True)
    url, key = shell.stdout.decode().split()
    assert url == server.url
    assert server.service(api_key=key).create_lora_training_client(server.model, rank=2).result().model_id
    server.close_clients()
    with pytest.raises(tinker.AuthenticationError):
        tinker.ServiceClient(base_url=url, api_key="tml-local").create_lora_training_client(server.model).result()
    assert key.removeprefix("tml-") not in server.log.read_text()


def test_the_key_and_the_state_are_private(server):
    assert mode(server.state / "api-key") == 0o600
    assert {mode(server.state / name) for name in (".", "checkpoints", "scratch")} == {0o700}


def test_every_route_needs_the_key(server):
    service = type("NoService", (), {"config": None})
    routes = create_app(service, "unused").openapi()["paths"]
    assert len(routes) > 30
    with httpx.Client(base_url=server.url) as http:
        for path in routes.keys() - OPEN_ROUTES:
            for method in routes[path]:
                for headers in ({}, {"X-API-Key": ""}, {"Authorization": "Bearer tml-local"}):
                    status = http.request(method, re.sub(r"\{.*?\}", "x", path), headers=headers).status_code
                    assert status == (403 if path.startswith("/download/") else 401), (method, path)


def test_a_restart_keeps_the_key_and_another_folder_has_another(tmp_path):
    (tmp_path / "other").mkdir()
    key = read_or_make_key(tmp_path / "api-key")
    assert read_or_make_key(tmp_path / "api-key") == key != read_or_make_key(tmp_path / "other/api-key")
    assert sorted(os.listdir(tmp_path)) == ["api-key", "other"]


@pytest.mark.parametrize(
    ("planted", "cause"),
    [
        ("readable", "open to other accounts"),
        ("writable", "open to other accounts"),
        ("foreign", "belongs to another account"),
        ("link", "is a link"),
        ("dangling link", "is a link"),
        ("pipe", "not a plain file"),
        ("folder", "not a plain file"),
        ("empty", "holds no key"),
    ],
)
def test_a_key_file_that_cannot_be_trusted_is_refused(tmp_path, monkeypatch, planted, cause):
    file, elsewhere = tmp_path / "api-key", tmp_path / "elsewhere"
    key = read_or_make_key(file)
    if planted in ("link", "dangling link", "pipe", "folder"):
        file.rename(elsewhere)
    plant = {
        "readable": lambda: file.chmod(0o640),
        "writable": lambda: file.chmod(0o602),
        "foreign": lambda: monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1),
        "link": lambda: file.symlink_to(elsewhere),
        "dangling link": lambda: file.symlink_to(tmp_path / "nothing"),
        "pipe": lambda: os.mkfifo(file, 0o600),
        "folder": lambda: file.mkdir(0o700),
        "empty": lambda: file.write_text(""),
    }
    plant[planted]()
    with pytest.raises(InputError, match=f"api-key .*{cause}.*Delete it") as caught:
        read_or_make_key(file)
    assert key not in str(caught.value) and not (tmp_path / "nothing").exists()


@pytest.mark.parametrize("key", ["tml-secret\n", "tml-secreté", " tml-secret"])
def test_a_key_that_no_client_could_send_is_refused_and_not_shown(cli, monkeypatch, key):
    monkeypatch.setenv("ISOGRAD_API_KEY", key)
    assert "ISOGRAD_API_KEY cannot be sent" in cli.error("serve")
    assert "secret" not in cli.stderr + repr(ServeConfig(model="m", api_key="tml-secret"))
