"""Save the steps that clients have not saved: periodically, when a client closes or goes idle, and at the exit."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress

from isograd.config.options.serve import ServeConfig
from isograd.runtime.save_clock import SaveClock
from isograd.server.backend.training import TrainingBackend
from isograd.server.jobs import Job, Jobs
from isograd.server.service.sessions import Session, Sessions
from isograd.server.store import Store

_SERVER = "(server)"  # owns the server's own jobs. No session can have this name
_SHUTDOWN_SECONDS = 20  # torchrun and Kubernetes kill a process 30 s after SIGTERM
_QUIET_SECONDS = 1  # a closing client that has sent nothing for this long has nothing left to send
_MAX_CLOSING_SECONDS = 45  # the SDK gives a request 60
_logger = logging.getLogger("isograd")


class Cleanup:
    """Frees the models of clients that have gone, but only once their unsaved steps are saved."""

    def __init__(
        self, config: ServeConfig, backend: TrainingBackend, sessions: Sessions, jobs: Jobs, store: Store
    ) -> None:
        self._config, self._backend, self._sessions = config, backend, sessions
        self._jobs, self._store = jobs, store
        self._last_round: Job | None = None
        self._clock = SaveClock()

    async def close_when_done(self, name: str) -> None:
        """Close a session once it has sent its last calls, and wait a limited time for its steps to be saved.

        The SDK asks to close while it is still sending calls that nobody awaited, and drops them once it is answered.
        """
        session = self._sessions.find(name)
        if session is None or not session.models:
            await asyncio.to_thread(self.close_session, name)
            return
        deadline = time.monotonic() + _MAX_CLOSING_SECONDS
        requests_seen = None
        while session.model_requests != requests_seen and time.monotonic() < deadline:
            requests_seen = session.model_requests
            await asyncio.sleep(_QUIET_SECONDS)
        if last_jobs := await asyncio.to_thread(self.close_session, name):
            replies = [asyncio.wrap_future(job.reply) for job in last_jobs]
            await asyncio.wait(replies, timeout=deadline - time.monotonic())

    def close_session(self, name: str) -> list[Job]:
        """Drop a session's requests, except its steps and saves. Return the jobs that then save and free it."""
        with self._sessions.lock:
            session = self._sessions.by_name.get(name)
            if session is None or session.closed:
                return []
            self._jobs.cancel(name)
            session.closed = True
            # One job at the end of each model's lane. The last of them finds the session with no request open.
            jobs = [Job(self._free_abandoned_sessions, name, lane, internal=True) for lane in session.models or [name]]
            for job in jobs:
                self._jobs.submit(job)
            return jobs

    def sweep_forever(self) -> None:
        """Look periodically for unsaved steps, idle sessions and expired checkpoints. This runs on its own thread."""
        while True:
            time.sleep(min(30, self._config.idle_seconds / 4, self._config.rank_timeout / 4))
            try:
                self._sweep()
            except Exception:
                _logger.exception("the sweep failed, and will run again")

    def save_before_exit(self) -> bool:
        """Stop all work, and save every model's unsaved steps. Return whether all were saved."""
        self._jobs.stop()
        model_ids = list(self._backend.learners)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while not self._autosave(model_ids):
            if time.monotonic() > deadline:
                _logger.error("stopping with unsaved steps")
                return False
            time.sleep(2)
            with suppress(OSError):  # the next attempt reports it
                self._store.make_folders()
        return True

    def _sweep(self) -> None:
        for name in self._jobs.owners():
            self._sessions.find(name)  # a client that waits for a job is not idle
        if self._last_round is None or self._last_round.reply.done():
            self._last_round = Job(self._save_and_free, _SERVER, internal=True)
            self._jobs.submit(self._last_round)
        self._store.delete_expired()

    def _save_and_free(self) -> None:
        if self._clock.is_due():  # first, since it needs no other rank, and one may be lost
            with self._clock.saving():
                self._autosave(list(self._backend.learners))
        self._backend.keep_alive()
        self._free_abandoned_sessions()

    def _free_abandoned_sessions(self) -> None:
        with self._sessions.lock:
            sessions = list(self._sessions.by_name.items())
        for name, session in sessions:
            if not self._is_abandoned(name, session):
                continue
            if not self._autosave(list(session.models)):
                continue  # until the next sweep
            with self._sessions.lock:
                if not self._is_abandoned(name, session):
                    continue  # the client came back during the save
                del self._sessions.by_name[name]
            self._free(name, session)

    def _is_abandoned(self, name: str, session: Session) -> bool:
        is_idle = time.monotonic() - session.last_seen > self._config.idle_seconds
        return (session.closed or is_idle) and name not in self._jobs.owners()

    def _autosave(self, model_ids: Iterable[str]) -> bool:
        """Save these models' unsaved steps, and return whether all were saved. One failure does not stop the rest."""
        all_saved = True
        for model_id in model_ids:
            try:
                self._backend.autosave(model_id)
            except Exception as error:
                _logger.error("could not save the model %s, so it stays in memory: %s", model_id, error)
                all_saved = False
        return all_saved

    def _free(self, name: str, session: Session) -> None:
        self._jobs.mark_departed(name)
        for model_id in session.models:
            self._backend.free(model_id)
        for sampler in session.samplers.values():
            sampler.delete_snapshot()
        for snapshot in session.inflight.values():
            snapshot.delete()
