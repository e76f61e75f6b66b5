"""Continuous batching: requests join and leave the batch at any token."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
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
from isograd.models.language_model import LanguageModel, check_ids
from isograd.sampling.decode.base import Decoder
from isograd.sampling.decode.cached import CachedDecoder
from isograd.sampling.decode.fast_weights import DecodingWeights
from isograd.sampling.decode.stock import StockDecoder
from isograd.sampling.draw import draw
from isograd.sampling.request import Request, Seed
from isograd.sampling.settings import Sample, Sampling
from isograd.sequences.example import integers
from isograd.templates.stops import find_stops

# Of the memory that is free. The rest is for a pass's own tensors, and on a CPU for other programs.
_CACHE_SHARE = {"cpu": 0.5, "cuda": 0.75}
# What takes more than this share of the memory that is free is given up for a training pass.
_KEPT_SHARE = 0.1
_SMALLEST_PREFILL = 64  # tokens
_SMALLEST_CACHE_BYTES = 2**26


class Scheduler:
    """Any thread submits requests. The thread that owns the model calls `run`, and all other methods.

    A version is any name for one state of the weights. Requests of several may be open at once, and share the cache's
    bound, but never its contents.

    max_rows: how many requests run at once.
    cache_bytes: the cache's bound. By default a share of the memory that is free. A request that is larger runs alone.
    on_submit: called in the submitting thread, to wake the model's.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Any = None,
        *,
        max_rows: int = 128,
        cache_bytes: int | None = None,
        int8: bool = False,
        on_submit: Callable[[], None] = lambda: None,
    ) -> None:
        require(max_rows > 0, "max_rows must be positive")
        require(cache_bytes is None or cache_bytes > 0, "cache_bytes must be positive")
        self._model, self._tokenizer, self._on_submit = model, tokenizer, on_submit
        self._max_rows, self._cache_bytes = max_rows, cache_bytes
        self._prefill_tokens = FAST_BUDGET[model.device.type]
        self._weights = DecodingWeights(model, int8)
        self._decoder: Decoder | None = None
        self._lock = threading.Lock()  # for `_waiting`
        self._waiting: dict[Hashable, deque[Request]] = {}  # by version
        self._running: list[Request] = []  # the oldest first, and all of one version
        model.caches.add(self)
        model.abilities.notify_of(type(model.stock).__name__, "batched_sampling")

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """Where sampling stops by default: the model's end tokens, and those with which its template ends a reply."""
        model = self._model
        return find_stops(self._tokenizer, getattr(model.stock, "generation_config", None), model.config).ids

    @property
    def nbytes(self) -> int:
        """Of the cache and of the weights' copies."""
        return self._weights.nbytes + (self._decoder.nbytes if self._decoder else 0)

    def submit(self, prompt: ArrayLike, settings: Sampling, seed: Seed, version: Hashable) -> Future[Sample]:
        """Check a request and queue it. Cancelling the future frees its row at the next token."""
        model, ids = self._model, integers("a prompt", prompt)
        require(len(ids), "a prompt needs at least one token")
        check_ids("a prompt", ids, model.vocabulary)
        require(self._tokenizer is not None or not settings.stop_strings, "stop strings need a tokenizer")
        room = model.max_length - len(ids) if model.max_length else settings.max_new_tokens
        require(room > 0, f"a prompt of {len(ids)} tokens leaves no room in the model's {model.max_length}")
        stop_tokens = self.end_tokens if settings.stop_tokens is None else settings.stop_tokens
        settings = replace(settings, max_new_tokens=min(room, settings.max_new_tokens), stop_tokens=stop_tokens)

        request = Request(ids, settings, seed, version, self._tokenizer)
        with self._lock:
            self._waiting.setdefault(version, deque()).append(request)
        self._on_submit()
        return request.result

    def open_versions(self) -> list[Hashable]:
        """Those that have a request running or waiting."""
        with self._lock:
            return list(dict.fromkeys([*(request.version for request in self._running[:1]), *self._waiting]))

    def run(self, version: Hashable, should_pause: Callable[[], bool] = lambda: False) -> None:
        """Work on this version's requests until none is left, or `should_pause` says so after a token.

        The model must be holding that version's weights. A pass that fails, fails the requests that were in it.
        """
        # A model's own decoding may keep tensors between calls. Made in inference mode, they would break training.
        is_packed = self._model.abilities.packed_sampling
        with torch.inference_mode(is_packed), torch.no_grad(), self._weights.in_use(version):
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
        """Give back the memory of the cache and of the weights' copies. Open requests are recomputed."""
        self._drop_cache()
        self._weights.clear()

    def make_room(self) -> None:
        """A training pass is about to start: `clear`, unless there is memory to spare."""
        if self.nbytes and self.nbytes > _KEPT_SHARE * own_free_bytes(self._model.device):
            self.clear()

    def _step(self, version: Hashable) -> None:
        """One more token for every request that runs."""
        decoder = self._decoder = self._decoder or self._new_decoder()
        self._release(decoder, [request for request in self._running if not self._may_go_on(request, version)])
        while not decoder.can_step():
            self._release(decoder, self._running[-1:])  # the youngest has least to lose
        self._admit(decoder, version)
        if self._running:
            self._draw(self._running, decoder.step(self._running))
            self._release(decoder, [request for request in self._running if request.result.done()])

    def _may_go_on(self, request: Request, version: Hashable) -> bool:
        # Past LongRoPE's threshold all of a sequence's keys change, so there it starts again.
        crosses_threshold = len(request.ids) - 1 == self._model.long_rope.threshold
        return request.version == version and not request.result.done() and not crosses_threshold

    def _admit(self, decoder: Decoder, version: Hashable) -> None:
        """In the order of arrival, so that short requests cannot starve a long one."""
        with self._lock:
            queue = self._waiting.get(version, deque())
            while queue and len(self._running) < decoder.max_rows:
                if not queue[0].result.done():
                    if not decoder.admit(queue[0]):
                        break
                    self._running.append(queue[0])
                queue.popleft()
            if not queue:
                self._waiting.pop(version, None)

    def _release(self, decoder: Decoder, requests: list[Request]) -> None:
        for request in requests:
            decoder.release(request)
        self._stop_running(requests)

    def _stop_running(self, requests: list[Request]) -> None:
        """Those that have not ended go to the front of their queue."""
        with self._lock:
            self._running = [request for request in self._running if request not in requests]
            for request in reversed(requests):
                if not request.result.done():
                    self._waiting.setdefault(request.version, deque()).appendleft(request)

    def _draw(self, requests: list[Request], logits: Tensor) -> None:
        """Requests that draw alike are drawn together."""
        alike: dict[Hashable, list[int]] = {}
        for index, request in enumerate(requests):
            settings = request.settings
            alike.setdefault((settings.temperature, settings.top_k, settings.top_p), []).append(index)
        for indices in alike.values():
            members = [requests[index] for index in indices]
            selected = logits if len(members) == len(requests) else logits[indices]
            uniforms = logits.new_tensor([member.uniform for member in members], dtype=torch.float64)
            tokens, logprobs = draw(selected, uniforms, members[0].settings)
            for member, token, logprob in zip(members, tokens.tolist(), logprobs.tolist(), strict=True):
                member.append(token, logprob)

    def _new_decoder(self) -> Decoder:
        model = self._model
        if not model.abilities.packed_sampling:
            return StockDecoder(model, self._max_rows)
        cache_bytes = self._cache_bytes or int(_CACHE_SHARE[model.device.type] * own_free_bytes(model.device))
        return CachedDecoder(model, self._max_rows, cache_bytes, self._prefill_tokens)

    def _recover(self, error: Exception, version: Hashable) -> None:
        """A pass broke off, so the cache may name keys that were never written."""
        rows, held = self._running, self._decoder.nbytes if self._decoder else 0
        can_shrink = len(rows) > 1 or (rows and self._prefill_tokens > _SMALLEST_PREFILL)
        if is_out_of_memory(error) and can_shrink:
            error.__traceback__ = None  # it holds on to all tensors of the pass
            self._max_rows, self._cache_bytes = max(len(rows) // 2, 1), max(held // 2, self._smallest_bound())
            self._prefill_tokens = max(self._prefill_tokens // 2, _SMALLEST_PREFILL)
            self._drop_cache()
            release_memory(self._model.device)
            notify(
                f"out of memory while sampling. From here on --sampler-rows is {self._max_rows}, and the cache holds "
                f"at most {size_text(self._cache_bytes)}. The samples go on, with the same result"
            )
            return
        if not rows:  # it failed before any request ran, and would again
            with self._lock:
                rows = list(self._waiting.pop(version, ()))
        for request in rows:
            request.fail(error)
        self._drop_cache()

    def _smallest_bound(self) -> int:
        """The cache may have held next to nothing when memory ran out."""
        return min(self._cache_bytes or _SMALLEST_CACHE_BYTES, _SMALLEST_CACHE_BYTES)

    def _drop_cache(self) -> None:
        self._decoder = None
        self._stop_running(self._running)
