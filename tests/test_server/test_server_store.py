"""Failures that a running server cannot be made to have at the right moment."""

from pathlib import Path

import pytest

from isograd import InputError
from isograd.server.store import CheckpointKey, Store

KEY = CheckpointKey("m", "external_weights", "out")


def save_export(store, text):
    store.save(KEY, {}, {}, overwrite=True, export=lambda folder: (folder / "weights").write_text(text))


def exported_text(store):
    return store.exported(KEY)["weights"].read_text()


def test_a_crash_between_the_two_renames_of_an_export_leaves_the_old_one(tmp_path, monkeypatch):
    store = Store(tmp_path, writes=False)  # takes no lock, like a server that has died
    store.make_folders()
    save_export(store, "old")
    with monkeypatch.context() as crash, pytest.raises(SystemExit):
        crash.setattr(Path, "replace", lambda *_: exit())
        crash.setattr(Store, "_finish_or_roll_back", lambda *_: None)
        save_export(store, "new")
    assert not list(tmp_path.glob("checkpoints/**/weights"))
    assert exported_text(Store(tmp_path)) == "old"
    assert not list((tmp_path / "scratch").iterdir())


def test_an_export_that_the_server_has_loaded_is_never_deleted_or_replaced(tmp_path):
    folder = tmp_path / "checkpoints/m/external_weights/out.files"
    (tmp_path / "link").symlink_to(folder)
    save_export(Store(tmp_path), "base")
    store = Store(tmp_path, inputs=[tmp_path / "link"])
    with pytest.raises(InputError, match="--model"):
        save_export(store, "new")
    with pytest.raises(InputError, match="--model"):
        store.delete(KEY)
    store.expire_in(KEY, -1)
    store.delete_expired()
    assert exported_text(store) == "base"
