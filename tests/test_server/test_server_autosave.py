"""Autosaves by the clock, and updates that fail or are empty, in a server whose clock and jobs the test drives."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from isograd import InputError
from isograd.config.options.serve import ServeConfig
from isograd.core.ledger import Ledger
from isograd.core.ranks import Ranks
from isograd.engine.build import Loader
from isograd.runtime import save_clock
from isograd.server.backend.shared_model import SharedModel
from isograd.server.backend.training import TrainingBackend
from isograd.server.jobs import Jobs
from isograd.server.requests import AdamParams, CreateModel, LoadWeights, Save
from isograd.server.service import cleanup
from isograd.server.service.sessions import Sessions
from isograd.server.store import Store
from isograd.server.wire import Datum, ForwardRequest

CALL = ForwardRequest([Datum(np.array([5, 6]), {"target_tokens": np.array([6, 7])})], "cross_entropy", {})


class Driven:
    """It holds the model `default`. Time passes only in `wait`, and in a save, which takes `save_seconds`."""

    def __init__(self, model_dir, folder, monkeypatch):
        self.now, self.save_seconds = 0, 0
        monkeypatch.setattr(save_clock, "time", SimpleNamespace(monotonic=lambda: self.now))
        config, self.store, self._jobs = ServeConfig(model=str(model_dir)), Store(folder), Jobs(10, 10, 1000)
        self.backend = TrainingBackend(config, self.store, SharedModel(config, Loader(config, Ranks())))
        self._cleanup = cleanup.Cleanup(config, self.backend, Sessions(), self._jobs, self.store)
        self.backend.create(CreateModel(base_model=config.model), seed=0)

        def slow_save(*arguments, save=self.store.save, **options):
            self.now += self.save_seconds
            save(*arguments, **options)

        self.store.save = slow_save

    def step(self, call=CALL):
        self.backend.run("default", call, True)
        return self.backend.optim_step("default", AdamParams())

    def wait(self, seconds):
        """Returns the steps that each checkpoint then holds."""
        self.now += seconds
        self._cleanup._sweep()
        self._jobs.work_one_turn()
        return {key.name: header["steps"] for key, header in self.store.listing()}


@pytest.fixture
def server(model_dir, tmp_path, monkeypatch):
    return Driven(model_dir, tmp_path, monkeypatch)


def test_unsaved_steps_are_saved_every_ten_minutes(server):
    server.step()
    assert server.wait(599) == {}
    assert server.wait(1) == {"autosave": 1}
    server.step()
    assert server.wait(599) == {"autosave": 1}
    assert server.wait(1) == {"autosave": 2}


def test_slow_saves_take_under_a_twentieth_of_the_time(server):
    server.save_seconds = 100
    server.step()
    assert server.wait(600) == {"autosave": 1}
    server.step()
    assert server.wait(3200) == {"autosave": 1}
    assert server.wait(200) == {"autosave": 2}


def test_an_autosave_never_replaces_the_checkpoint_of_another_model_or_of_the_client(server):
    server.step()
    server.wait(600)
    server.backend.load(LoadWeights(path="xorl://default/weights/autosave", optimizer=True))
    server.step()
    assert server.wait(600) == {"autosave": 1, "autosave-2": 2}
    server.backend.save("weights", Save(model_id="default", path="autosave-2", overwrite=True))
    server.step()
    assert server.wait(600) == {"autosave": 1, "autosave-2": 2, "autosave-3": 3}


def test_a_half_updated_model_does_not_replace_its_autosave(server):
    server.step()
    server.wait(600)
    server.step()
    server.backend.learner("default").policy.optimizer.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        server.step()
    assert server.wait(600) == {"autosave": 1}
    with pytest.raises(InputError, match="Resume from tinker://default/weights/autosave"):
        server.step()


def test_a_step_that_breaks_off_before_its_update_loses_no_earlier_one(server, monkeypatch):
    server.step()
    server.backend.run("default", CALL, True)
    monkeypatch.setattr(Ledger, "settle", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        server.backend.optim_step("default", AdamParams())
    assert server.wait(0) == {"autosave": 1}


def test_a_step_with_no_scored_token_changes_nothing(server):
    server.step()
    policy = server.backend.learner("default").policy
    before = {name: value.clone() for name, value in policy.state_dict().items()}
    targets, zeros = np.array([6, 7]), np.zeros(2)
    unscored = {"cross_entropy": {"weights": zeros}, "ppo": {"logprobs": zeros, "advantages": zeros}}
    for loss, arrays in unscored.items():
        metrics = server.step(ForwardRequest([Datum(np.array([5, 6]), {"target_tokens": targets} | arrays)], loss, {}))
        assert (metrics["skipped"], metrics["step"]) == (1, 1)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
