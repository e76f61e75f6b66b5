"""Schedule sampling requests by continuous batching: a request can join or leave the batch at any token."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from isograd.core.errors import notify, require
from isograd.core.out_of_memory import is_out_of_memory
from isograd.engine.memory.free import own_free_bytes
from isograd.engine.memory.plan import FAST_BUDGET, size_text
from isograd.engine.memory.retry import release_memory
from isograd.images.image import Image
from isograd.models.language_model import LanguageModel, check_ids
from isograd.sampling.decode.base import Decoder
from isograd.sampling.decode.cached import CachedDecoder
from isograd.sampling.decode.fast_weights import DecodingWeights
from isograd.sampling.decode.graphs import StepGraphs
from isograd.sampling.decode.stock import StockDecoder
from isograd.sampling.draw import draw
from isograd.sampling.request import Request, Seed
from isograd.sampling.settings import Sample, Sampling
from isograd.sequences.example import integers
from isograd.templates.stops import find_stops

# The cache's default share of the free memory. The rest is for activations and, on a CPU, for other programs.
_CACHE_SHARE = {"cpu": 0.5, "cuda": 0.75}
_MAX_SHARE_KEPT_IN_TRAINING = 0.1  # of the free memory
_SMALLEST_PREFILL_TOKENS = 64
_SMALLEST_CACHE_BYTES = 2**26


class Scheduler:
    """Batches sampling requests. Any thread may `submit`; the thread that owns the model calls the other methods.

    A version is any name for one state of the weights. Requests of several versions may be open at once. They share the
    cache's memory, but never its contents.

    max_rows: how many requests run at once.
    cache_bytes: the cache's limit, by default a share of the free memory. A request that needs more runs alone.
    record_routes: give each sample the experts that its tokens went through.
    on_submit: a function that is called in the submitting thread, to wake the model's thread.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Any = None,
        *,
        max_rows: int = 128,
        cache_bytes: int | None = None,
        int8: bool = False,
        record_routes: bool = False,
        on_submit: Callable[[], None] = lambda: None,
    ) -> None:
        require(max_rows > 0, "max_rows must be positive")
        require(cache_bytes is None or cache_bytes > 0, "cache_bytes must be positive")
        can_record = model.experts and model.abilities.packed_sampling
        require(
            can_record or not record_routes, "record_routes needs a mixture of experts that samples in packed passes"
        )
        self._record_routes = record_routes
        self._model, self._tokenizer, self._on_submit = model, tokenizer, on_submit
        self._max_rows, self._cache_bytes = max_rows, cache_bytes
        self._prefill_tokens = FAST_BUDGET[model.device.type]
        self._weights = DecodingWeights(model, int8)
        self._graphs = StepGraphs(model, int8)
        self._decoder: Decoder | None = None
        self._lock = threading.Lock()  # guards `_waiting`
        self._waiting: dict[Hashable, deque[Request]] = {}  # by version
        self._running: list[Request] = []  # oldest first; they all have the same version
        model.caches.add(self)
        model.abilities.notify_of(type(model.stock).__name__, "batched_sampling")

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """Return the default stop tokens: the model's end tokens, and those with which its template ends a reply."""
        generation_config = getattr(self._model.stock, "generation_config", None)
        return find_stops(self._tokenizer, generation_config, self._model.config).ids

    @property
    def nbytes(self) -> int:
        """Return the memory that the cache and the copies of the weights take."""
        return self._weights.nbytes + (self._decoder.nbytes if self._decoder else 0)

    def submit(
        self, prompt: ArrayLike, settings: Sampling, seed: Seed, version: Hashable, images: Sequence[Image] = ()
    ) -> Future[Sample]:
        """Check a request and queue it. Cancelling the future frees its row at the next token."""
        model, ids = self._model, integers("a prompt", prompt)
        require(len(ids), "a prompt needs at least one token")
        check_ids("excluded", settings.excluded, model.vocabulary)
        model.check_tokens("a prompt", ids, {image.key: image for image in images})
        if images:
            model.vision.check(ids[:-1], {image.key: image for image in images})
            require(ids[-1] >= 0, "a prompt cannot end in an image")
        require(self._tokenizer is not None or not settings.stop_strings, "stop strings need a tokenizer")
        room = model.max_length - len(ids) if model.max_length else settings.max_new_tokens
        require(room > 0, f"a prompt of {len(ids)} tokens leaves no room in the model's {model.max_length}")
        stop_tokens = self.end_tokens if settings.stop_tokens is None else settings.stop_tokens
        settings = replace(settings, max_new_tokens=min(room, settings.max_new_tokens), stop_tokens=stop_tokens)

        request = Request(ids, settings, seed, version, self._tokenizer, images)
        with self._lock:
            self._waiting.setdefault(version, deque()).append(request)
        self._on_submit()
        return request.result

    def open_versions(self) -> list[Hashable]:
        """Return the versions that have a request running or waiting."""
        with self._lock:
            running = [self._running[0].version] if self._running else []
            return list(dict.fromkeys([*running, *self._waiting]))

    def run(self, version: Hashable, should_pause: Callable[[], bool] = lambda: False) -> None:
        """Work on this version's requests until none is left, or until `should_pause` returns true after a token.

        The model must be holding that version's weights. If a step fails, the requests that were in it get its error.
        """
        # A model's own decoding may keep tensors between calls, which would break training if made in inference mode.
        is_packed = self._model.abilities.packed_sampling
        with torch.inference_mode(is_packed), torch.no_grad(), self._weights.in_use(version):
            self._graphs.follow_weights()
            while version in self.open_versions():
                try:
                    self._step(version)
                except Exception as error:
                    self._recover(error, version)
                except BaseException:
                    self._drop_cache()
                    raise
                if should_pause():
                    return

    def clear(self) -> None:
        """Free the cache and the copies of the weights. Open requests will be recomputed."""
        self._drop_cache()
        self._weights.clear()

    def make_room(self) -> None:
        """Call `clear` before a training pass, unless there is memory to spare."""
        if self.nbytes and self.nbytes > _MAX_SHARE_KEPT_IN_TRAINING * own_free_bytes(self._model.device):
            self.clear()

    def _step(self, version: Hashable) -> None:
        """Update the batch, and then draw one more token for every request in it."""
        if self._decoder is None:
            self._decoder = self._new_decoder()
        decoder = self._decoder
        leaving = [request for request in self._running if not self._can_continue(request, version)]
        self._release(decoder, leaving)
        while not decoder.can_step():
            self._release(decoder, self._running[-1:])  # preempt the newest request, which has least to recompute
        self._admit(decoder, version)
        if self._running:
            self._draw(self._running, decoder.step(self._running))
            finished = [request for request in self._running if request.is_complete or request.result.done()]
            self._release(decoder, finished)

    def _can_continue(self, request: Request, version: Hashable) -> bool:
        # When a sequence passes LongRoPE's threshold, all its keys change, so it must be computed again.
        crosses_threshold = len(request.ids) - 1 == self._model.long_rope.threshold
        return request.version == version and not request.result.done() and not crosses_threshold

    def _admit(self, decoder: Decoder, version: Hashable) -> None:
        """Start waiting requests in their order of arrival, so that short requests cannot starve a long one."""
        with self._lock:
            queue = self._waiting.get(version, deque())
            while queue and len(self._running) < decoder.max_rows:
                request = queue[0]
                if not request.result.done():
                    if not decoder.admit(request):
                        break
                    self._running.append(request)
                queue.popleft()
            if not queue:
                self._waiting.pop(version, None)

    def _release(self, decoder: Decoder, requests: list[Request]) -> None:
        for request in requests:
            decoder.release(request)
            if request.is_complete:
                request.finish()
        self._requeue(requests)

    def _requeue(self, requests: list[Request]) -> None:
        """Take requests out of the batch. Any that have not ended go back to the front of their queue."""
        with self._lock:
            self._running = [request for request in self._running if request not in requests]
            for request in reversed(requests):
                if not request.result.done():
                    self._waiting.setdefault(request.version, deque()).appendleft(request)

    def _draw(self, requests: list[Request], logits: Tensor) -> None:
        """Draw the next token of each request, with one call for all requests that have the same settings."""
        by_settings: dict[Hashable, list[int]] = {}
        for index, request in enumerate(requests):
            settings = request.settings
            key = settings.temperature, settings.top_k, settings.top_p, settings.record_supports, settings.excluded
            by_settings.setdefault(key, []).append(index)
        draws = []  # all are made before any request changes, so that a step which fails can be run again
        for indices in by_settings.values():
            members = [requests[index] for index in indices]
            selected = logits if len(members) == len(requests) else logits[indices]
            uniforms = logits.new_tensor([member.uniform for member in members], dtype=torch.float64)
            draws.append((members, draw(selected, uniforms, members[0].settings)))
        for members, drawn in draws:
            for member, token, logprob in zip(members, drawn.tokens.tolist(), drawn.logprobs.tolist(), strict=True):
                member.append(token, logprob)
            if drawn.supports is not None and drawn.support_masses is not None:
                supports, masses = drawn.supports.int().cpu().numpy(), drawn.support_masses.tolist()
                for member, support, mass in zip(members, supports, masses, strict=True):
                    member.add_support(support[support >= 0], mass)

    def _new_decoder(self) -> Decoder:
        model = self._model
        if not model.abilities.packed_sampling:
            return StockDecoder(model, self._max_rows)
        cache_bytes = self._cache_bytes or int(_CACHE_SHARE[model.device.type] * own_free_bytes(model.device))
        return CachedDecoder(
            model, self._graphs, self._max_rows, cache_bytes, self._prefill_tokens, self._record_routes
        )

    def _recover(self, error: Exception, version: Hashable) -> None:
        """Handle a failed step. The cache is always dropped, since it may list keys that were never written."""
        requests = self._running
        can_shrink = len(requests) > 1 or (requests and self._prefill_tokens > _SMALLEST_PREFILL_TOKENS)
        if is_out_of_memory(error) and can_shrink:
            error.__traceback__ = None  # the traceback keeps all tensors of the step alive
            self._halve_limits()
            return
        if not requests:  # the step failed before any request ran, and would fail again
            with self._lock:
                requests = list(self._waiting.pop(version, ()))
        for request in requests:
            request.fail(error)
        self._drop_cache()

    def _halve_limits(self) -> None:
        """Halve the batch, the cache and the prefill passes after running out of memory."""
        held_bytes = self._decoder.nbytes if self._decoder else 0
        # The cache may have been nearly empty when memory ran out, so its limit has a floor.
        smallest_bytes = min(self._cache_bytes or _SMALLEST_CACHE_BYTES, _SMALLEST_CACHE_BYTES)
        self._cache_bytes = max(held_bytes // 2, smallest_bytes)
        self._max_rows = max(len(self._running) // 2, 1)
        self._prefill_tokens = max(self._prefill_tokens // 2, _SMALLEST_PREFILL_TOKENS)
        self._drop_cache()
        release_memory(self._model.device)
        notify(
            f"out of memory while sampling. From here on --sampler-rows is {self._max_rows}, and the cache holds "
            f"at most {size_text(self._cache_bytes)}. Sampling continues, and gives the same samples"
        )

    def _drop_cache(self) -> None:
        self._decoder = None
        self._graphs.clear()
        self._requeue(self._running)
