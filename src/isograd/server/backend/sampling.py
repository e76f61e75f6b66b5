"""Sample from the base model, or from a snapshot of a client's weights. Only rank 0 samples."""

import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from isograd.config.options.serve import ServeConfig
from isograd.core.errors import require
from isograd.core.ranks import Ranks
from isograd.images.image import Image
from isograd.sampling.scheduler import Scheduler
from isograd.sampling.settings import Sampling
from isograd.sequences.example import Example, integers
from isograd.server.backend.adapters import AdapterSpec
from isograd.server.backend.sample_queue import SampleQueue, Samples, SampleTask
from isograd.server.backend.shared_model import Parameters, SharedModel
from isograd.server.requests import SampleRequest, SamplingParams

_LOADED_VERSIONS = 2
_ROWS_OF_LOGITS = 128  # that are in memory at once
# A turn's first token pays for swapping the weights in, and for any keys that were evicted. The turn then goes on for
# this many times as long, within these bounds, so that most of it is spent on sampling.
_PAYBACK = 3
_MIN_TURN_SECONDS, _MAX_PAYBACK_SECONDS = 0.05, 10
DEFAULT_NEW_TOKENS = 4096  # for a model that states no length limit


class SamplingBackend:
    """Checks sampling requests, and runs a queue of them through the scheduler with its weights in the model."""

    def __init__(self, config: ServeConfig, shared: SharedModel) -> None:
        self._config, self._shared = config, shared
        self._scheduler = self._new_scheduler()
        self._engine = shared.loader.engine(shared.model, ranks=Ranks())
        self._loaded: OrderedDict[Hashable, tuple[AdapterSpec, Parameters]] = OrderedDict()
        self._max_length = shared.model.max_length

    def prepare(self, owner: str, request: SampleRequest) -> SampleTask:
        """Turn a request of the Tinker SDK into a checked task. Any thread may call this."""
        params = request.sampling_params
        top_k = params.top_k if params.top_k > 0 else None
        new_tokens = params.max_tokens or self._max_length or DEFAULT_NEW_TOKENS
        settings = Sampling(new_tokens, params.temperature, top_k, params.top_p, *self._stops(params))
        seed = secrets.randbits(63) if params.seed is None else params.seed % 2**64
        task = self.checked_task(owner, request.prompt.ids, settings, (seed,), request.num_samples)
        if request.prompt_logprobs:
            task.scored_tokens = request.prompt_logprobs_last_n or len(task.prompt)
        return task

    def checked_task(
        self,
        owner: str,
        prompt: Sequence[int],
        settings: Sampling,
        seed: tuple[int, ...],
        num_samples: int = 1,
        images: Sequence[Image] = (),
    ) -> SampleTask:
        """Return a task, after checking it against the limits of the model and the server. Any thread may call this."""
        ids, new_tokens = integers("the prompt", prompt), settings.max_new_tokens
        require(len(ids), "the prompt is empty")
        self._shared.model.check_tokens("the prompt", ids, {image.key: image for image in images})
        if self._max_length:
            new_tokens = min(new_tokens, self._max_length - len(ids))
            require(new_tokens > 0, f"a prompt of {len(ids)} tokens leaves no room in the model's {self._max_length}")
        require(
            len(ids) + num_samples * new_tokens <= self._config.max_tokens,
            f"the request asks for over {self._config.max_tokens} tokens, the server's --max-tokens",
        )
        return SampleTask(owner, ids, settings, seed, num_samples, images=images)

    def run_turn(self, queue: SampleQueue, owed_seconds: float, others_wait: Callable[[], bool]) -> None:
        """Sample until the queue is empty, or until its time is up and something else needs the model."""
        scheduler, start = self._scheduler, time.monotonic()
        deadline: float | None = None

        def should_pause() -> bool:
            nonlocal deadline
            now = time.monotonic()
            if deadline is None:
                payback = min(_PAYBACK * (now - start), _MAX_PAYBACK_SECONDS)
                deadline = max(now + payback, start + owed_seconds, start + _MIN_TURN_SECONDS)
            queue.refill(scheduler)
            has_other_work = bool(queue.unscored or queue.failures)
            return now >= deadline and (has_other_work or others_wait())

        with self._shared.use_weights(*self._weights_of(queue)):
            queue.refill(scheduler)
            scheduler.run(queue.version, should_pause)
            self._score_prompts(queue)
            if queue.next_owner() is None:
                scheduler.run(queue.version)  # only cancelled rows are left, and this frees them

    def restart(self) -> None:
        """Replace the scheduler, whose limits a request that was too large has lowered. No request may be open."""
        self._scheduler = self._new_scheduler()

    def _new_scheduler(self) -> Scheduler:
        config, shared = self._config, self._shared
        cache_bytes = math.ceil(config.sampler_cache_gib * 2**30) if config.sampler_cache_gib else None
        return Scheduler(shared.model, shared.tokenizer, max_rows=config.sampler_rows, cache_bytes=cache_bytes)

    def _score_prompts(self, queue: SampleQueue) -> None:
        """Add the prompt's log-probabilities to finished tasks. The first token, and any not asked for, get NaN."""
        unscored, queue.unscored = queue.unscored, {}
        for task in [task for task in unscored if task.top_logprobs is not None]:
            samples = unscored.pop(task)
            try:
                task.end(
                    Samples(samples, ranked=self._ranked([*task.prompt, *samples[0].tokens], task.top_logprobs or 0))
                )
            except Exception as error:
                queue.failures[task] = error
        if not unscored:
            return
        try:
            outputs = self._engine.forward([Example.from_labels(task.prompt, task.prompt) for task in unscored])
        except Exception as error:
            queue.failures |= dict.fromkeys(unscored, error)
            return
        for (task, samples), output in zip(unscored.items(), outputs, strict=True):
            logprobs = np.concatenate([[np.nan], output["logprobs"].numpy()])
            logprobs[: -task.scored_tokens] = np.nan
            task.end(Samples(samples, logprobs))

    @torch.no_grad()
    def _ranked(self, ids: list[int], count: int) -> list[dict[int, float]]:
        """Return the log-probabilities of each token but the first, and of the `count` likeliest in its place."""
        model = self._shared.model
        head, targets = model([Example.from_labels(ids, ids)]).head, model.tensor(np.array(ids[1:]))
        ranked: list[dict[int, float]] = []
        for start in range(0, len(targets), _ROWS_OF_LOGITS):
            rows = slice(start, start + _ROWS_OF_LOGITS)
            logprobs = head.logits(rows).log_softmax(1)
            tokens = torch.cat([targets[rows, None], logprobs.topk(min(count, model.vocabulary)).indices], 1)
            ranked += map(dict, map(zip, tokens.tolist(), logprobs.gather(1, tokens).tolist()))
        return ranked

    def _stops(self, params: SamplingParams) -> tuple[tuple[int, ...] | None, tuple[str, ...]]:
        """Return the stop tokens, where None means the model's own, and the stop strings."""
        if params.stop is None:
            return None, ()
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        strings = tuple(stop for stop in stops if isinstance(stop, str))
        if not strings:
            return tuple(map(int, stops)), ()
        require(self._shared.tokenizer is not None, "the model has no tokenizer, so stop takes token ids only")
        return None, strings

    def _weights_of(self, queue: SampleQueue) -> tuple[AdapterSpec, Parameters]:
        if queue.checkpoint is None:
            return AdapterSpec(0), {}
        if queue.version not in self._loaded:
            if len(self._loaded) == _LOADED_VERSIONS:
                self._loaded.popitem(last=False)
            _, spec, state = self._shared.upgrade_and_check(queue.checkpoint)
            self._loaded[queue.version] = spec, self._shared.stored_weights(spec, state)
        self._loaded.move_to_end(queue.version)
        return self._loaded[queue.version]
