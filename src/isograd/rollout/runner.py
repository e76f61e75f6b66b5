"""Play episodes concurrently, on an event loop that runs beside the model's thread."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from isograd.config.options.online import RLConfig, SamplingConfig
from isograd.core.errors import EpisodeFailed, InputError, Interrupted
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.endpoint.conversation import Conversation
from isograd.images.image import Image
from isograd.rollout.episode import Episode, Player
from isograd.runtime.event_loop import BackgroundLoop
from isograd.runtime.signals import StopRequest
from isograd.runtime.threads import abandon_thread_pools
from isograd.sampling.generator import Generator
from isograd.sampling.request import Seed
from isograd.sampling.settings import Sample, Sampling

# Episodes get this long to make their first calls, which are then sampled together. A later call joins them.
_FIRST_CALL_SECONDS = 0.1
_TICK_SECONDS = 0.01
_NO_CALL = "it ended without a call to the model. An agent must use the base_url and api_key that it is given"
_NO_ROOM = "its first prompt leaves no room for a reply. Shorten it or the tools' descriptions, or raise --max-length"


class EpisodeSpec(NamedTuple):
    """Describes an episode that is yet to be played. `Episode` explains `batch` and `group`.

    seed: seeds its sampling.
    task_seed: seeds its environment, and is the same for its whole group.
    """

    prompt: Prompt
    batch: int
    group: int
    seed: tuple[int, ...]
    task_seed: int
    settings: Sampling


GeneratorFor = Callable[[EpisodeSpec], Generator]


class EpisodeRunner:
    """Plays episodes. Call it from the model's thread. With no `player`, an episode is a single reply."""

    def __init__(self, config: SamplingConfig, encoder: Encoder, stop: StopRequest, player: Player | None) -> None:
        self._encoder, self._stop, self.player = encoder, stop, player
        self._max_turns, self._timeout = None, math.inf
        if isinstance(config, RLConfig):
            self._max_turns, self._timeout = config.max_turns, config.episode_timeout or math.inf
        self._writes_transcripts = config.rules.shows_whole_episodes and not getattr(config, "agent", None)
        self._loop: BackgroundLoop | None = None
        self._signals = ExitStack()
        self._has_abandoned_code = False  # whether a cancelled episode's code may still be running

    @property
    def has_player(self) -> bool:
        """Return whether there is a player. Without one, episodes wait for nothing but the model."""
        return self.player is not None

    def open(self) -> None:
        """Open the player. Until `close`, a signal that would kill the process raises `Interrupted` instead."""
        if self.player:
            self._signals.enter_context(self._stop.listening(raise_at_once=True))
            self._running_loop().submit(self.player.open()).result()

    def start(self, specs: Sequence[EpisodeSpec], generator_for: GeneratorFor, version: int) -> Future[list[Episode]]:
        """Start the episodes in order, and return once each has made its first model call or a player is slow to.

        The future fails only if a generator does. That is not an episode's fault, and it ends the run.
        """
        first_calls = threading.Semaphore(0)
        future = self._running_loop().submit(self._play_all(specs, generator_for, version, first_calls.release))
        deadline = time.monotonic() + (_FIRST_CALL_SECONDS if self.has_player else math.inf)
        missing = len(specs)
        while missing and not future.done() and time.monotonic() < deadline:
            if first_calls.acquire(timeout=_TICK_SECONDS):
                missing -= 1
        return future

    def is_interrupted(self) -> bool:
        """Return whether a signal may have spoilt the open episodes, by ending their tools' processes too."""
        return self.has_player and bool(self._stop.number)

    def raise_if_interrupted(self) -> None:
        """Raise `Interrupted` if a signal may have spoilt the open episodes."""
        if self.is_interrupted():
            raise Interrupted(self._stop.number)

    def close(self) -> None:
        """Cancel the episodes that are still playing, and close the player. A signal does not interrupt that."""
        if self.player:
            with self._signals, self._stop.listening():
                self._running_loop().close(self.player.close)
        elif self._loop:
            self._loop.close()
        self._loop = None
        if self._has_abandoned_code:
            abandon_thread_pools()

    def _running_loop(self) -> BackgroundLoop:
        self._loop = self._loop or BackgroundLoop(runs_user_code=self.has_player)
        return self._loop

    async def _play_all(
        self, specs: Sequence[EpisodeSpec], generator_for: GeneratorFor, version: int, on_first_call: Callable[[], None]
    ) -> list[Episode]:
        async def play(spec: EpisodeSpec) -> Episode:
            return await self._play(spec, _EpisodeGenerator(generator_for(spec), on_first_call), version)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(play(spec)) for spec in specs]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _play(self, spec: EpisodeSpec, generator: "_EpisodeGenerator", version: int) -> Episode:
        conversation = Conversation(self._encoder, generator, spec.settings, spec.seed, self._max_turns)
        episode = Episode(spec.prompt, spec.batch, spec.group, version, calls=[])
        try:
            if self.player is None:
                await conversation.complete(spec.prompt.ids, images=spec.prompt.images)
            else:
                await self._let_player_play(episode, spec.task_seed, conversation, generator)
        finally:
            generator.close()
        episode.calls = conversation.calls
        if episode.calls:
            episode.text, episode.answer = self._read_last_reply(episode, spec.settings)
        if len(episode.calls) > 1 and self._writes_transcripts:
            episode.transcript = self._transcript(episode)
        return episode

    async def _let_player_play(
        self, episode: Episode, task_seed: int, conversation: Conversation, generator: "_EpisodeGenerator"
    ) -> None:
        """Have the player play an episode within its time limit, and set the episode's outcome or its failure."""
        assert self.player is not None
        # The player gets a task of its own, which is left behind if it ignores being cancelled.
        playing = asyncio.ensure_future(self.player.play(episode.prompt, conversation, task_seed))
        playing.add_done_callback(lambda _: playing.cancelled() or playing.exception())  # or asyncio would log it
        try:
            while not playing.done() and not generator.error and generator.idle_seconds < self._timeout:
                seconds_left = self._timeout - generator.idle_seconds
                await asyncio.wait([playing], timeout=min(max(seconds_left, _TICK_SECONDS), 1))
            is_late = not playing.done()
        finally:
            self._has_abandoned_code |= playing.cancel()

        if generator.error:  # even if the player has caught it
            raise generator.error
        if is_late:
            episode.failure = f"it timed out after {self._timeout:g} s outside the model's calls (--episode-timeout)"
        elif playing.cancelled():
            episode.failure = repr(asyncio.CancelledError())
        elif error := playing.exception():
            episode.failure = str(error) if isinstance(error, InputError) else repr(error)
            episode.is_excused = isinstance(error.__cause__, EpisodeFailed)
        elif not conversation.calls:
            episode.failure = _NO_ROOM if conversation.limit_reached else _NO_CALL
            if release := playing.result().release:
                release()
        else:
            outcome = playing.result()
            episode.outcome = replace(outcome, truncated=outcome.truncated or conversation.limit_reached)

    def _transcript(self, episode: Episode) -> str:
        """Decode all that followed the prompt, as verl does. Where the history was rewritten, only replies count."""
        ids: list[int] = []
        seen = episode.calls[0].prompt_ids
        for call in episode.calls:
            if call.prompt_ids[: len(seen)] == seen:
                ids += call.prompt_ids[len(seen) :]
            ids += call.sample.tokens
            seen = [*call.prompt_ids, *call.sample.tokens]
        return self._encoder.tokenizer.decode(self._encoder.with_real_ids(ids), skip_special_tokens=True)

    def _read_last_reply(self, episode: Episode, settings: Sampling) -> tuple[str, str]:
        """Return the text of an episode's last reply, with and without its reasoning."""
        call, replies, in_reasoning = episode.calls[-1], self._encoder.replies, episode.prompt.in_reasoning
        if self.has_player:
            prompt = self._encoder.tokenizer.decode(self._encoder.with_real_ids(call.prompt_ids))
            in_reasoning = replies.ends_in_reasoning(prompt)
        return replies.read(call.sample.tokens, settings.stop_tokens or (), settings.stop_strings, in_reasoning)


class _EpisodeGenerator:
    """Wraps the generator for one episode. It keeps the episode's clock, and cancels its calls when it ends.

    error: the error that the wrapped generator has raised, if any.
    """

    def __init__(self, generator: Generator, on_first_call: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self._generator = generator
        self._on_first_call: Callable[[], None] | None = on_first_call
        self._running: set[asyncio.Task[Sample]] = set()
        self._is_closed = False
        self._idle_before, self._idle_since = 0.0, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """Return the time spent outside model calls. The model's own time depends on its other work, so is left out."""
        return self._idle_before + (0.0 if self._running else time.monotonic() - self._idle_since)

    async def generate(
        self, prompt: Sequence[int], settings: Sampling, seed: Seed, images: Sequence[Image] = ()
    ) -> Sample:
        """Generate a reply, unless the episode has ended."""
        if self._is_closed:
            raise InputError("this episode is over")
        task = asyncio.ensure_future(self._generator.generate(prompt, settings, seed, images))
        asyncio.get_running_loop().call_soon(self._note_first_call)  # after the task's first step has submitted it
        self._idle_before = self.idle_seconds
        self._running.add(task)
        try:
            return await task
        except Exception as error:
            self.error = error
            raise
        finally:
            self._running.remove(task)
            self._idle_since = time.monotonic()

    def close(self) -> None:
        """Cancel the episode's running calls, and reject any further ones."""
        self._is_closed = True
        self._note_first_call()
        for task in self._running:
            task.cancel()

    def _note_first_call(self) -> None:
        if self._on_first_call:
            self._on_first_call()
            self._on_first_call = None
