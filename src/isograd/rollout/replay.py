"""Decide which of the sampler's choices a run replays, and turn episodes into examples that carry them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from isograd.config.options.online import SamplingConfig
from isograd.core.errors import notify, require
from isograd.models.language_model import LanguageModel
from isograd.models.moe.routing import recording_routes, router_shape
from isograd.parallel.placement import reshard
from isograd.rollout.episode import Episode
from isograd.rollout.metrics import weighted_mean
from isograd.rollout.source import Metrics
from isograd.sampling.settings import Sampling
from isograd.sequences.example import Example
from isograd.sequences.replay import UNROUTED, settle_routes

# Where the model is unsure, top-p alone may keep most of the vocabulary, which is too much to store for each token.
_LARGEST_SUPPORT = 1024


def with_supports_recorded(settings: Sampling, vocabulary: int) -> Sampling:
    """Return settings that record each token's support, and that limit its size if no top-k does."""
    require(settings.top_k != 1, "a policy with --top-k 1 has no choice, and so no gradient. Raise it, or remove it")
    if settings.top_k is None and vocabulary > _LARGEST_SUPPORT:
        notify(f"--top-p chooses among the {_LARGEST_SUPPORT:,} likeliest tokens. For another limit, add --top-k")
    return replace(settings, top_k=settings.top_k or min(_LARGEST_SUPPORT, vocabulary), record_supports=True)


def should_replay_routes(
    config: SamplingConfig, model: LanguageModel, sampler_rounds: bool, sampler_obstacle: str | None
) -> bool:
    """Return whether the sampler must record routes, and say so if it should but cannot. Every rank must call this.

    sampler_rounds: the sampler computes below float32. In float32 on both sides, the routers practically always agree.
    sampler_obstacle: why the sampler cannot record routes, if it cannot.
    """
    is_rounded = sampler_rounds or model.dtype.itemsize < 4
    is_default = config.replay_routes is None and is_rounded and config.rules.follows_the_sampler
    if not (config.trains and router_shape(model.config) and (config.replay_routes or is_default)):
        return False
    obstacle = _why_not_replayable(model) or sampler_obstacle
    require(not (obstacle and config.replay_routes), f"--replay-routes cannot work, since {obstacle}")
    if obstacle:
        notify(f"training may choose other experts than sampling did, since {obstacle}")
    return not obstacle


@torch.no_grad()
def _why_not_replayable(model: LanguageModel) -> str | None:
    """Check that replaying the router's own choice changes nothing, and that another choice reaches the experts."""
    name, shape = type(model.stock).__name__, router_shape(model.config)
    if not (shape and model.abilities.packing and model.experts and len(model.routers) == len(model.experts)):
        return f"{name} cannot run packed, or lacks a router module beside each layer's experts"
    expert_count, per_token = shape
    example = Example.from_completion([0], np.arange(4 * model.ranks.context_size) % model.vocabulary)
    by_layer = (np.arange(len(model.routers))[:, None] + np.arange(per_token)) % expert_count
    forced = np.tile(by_layer.astype(np.int16), (len(example.input_ids), 1, 1))

    plain = model([example]).hidden
    left_to_choose = model([replace(example, routes=np.full_like(forced, UNROUTED))]).hidden
    with recording_routes(model.experts) as arrived:
        model([replace(example, routes=forced)])
    reshard(model)
    pairs = zip(arrived, model.tensor(by_layer), strict=False)
    do_arrive = len(arrived) == len(by_layer) and all((seen == wanted).all() for seen, wanted in pairs)
    is_unchanged = (plain - left_to_choose).norm() <= 0.01 * plain.norm()
    if all(model.ranks.gather(bool(do_arrive and is_unchanged))):
        return None
    return f"the routers of {name} do not choose by one top-k over all experts"


def settle_shared_prefixes(episodes: Sequence[Episode]) -> Metrics:
    """Give each prefix that several calls share the routes of the first. Return the share of tokens changed."""
    calls = [(episode, index) for episode in episodes if not episode.failure for index in range(len(episode.calls))]
    sequences, recorded = [], []
    for episode, index in calls:
        call = episode.calls[index]
        if call.sample.routes is None:
            return {}
        sequences.append(np.array([*call.prompt_ids, *call.sample.tokens]))
        recorded.append(call.sample.routes)

    overruled = tokens = 0
    for (episode, index), own, settled in zip(calls, recorded, settle_routes(sequences, recorded), strict=True):
        call = episode.calls[index]
        episode.calls[index] = replace(call, sample=replace(call.sample, routes=settled))
        differs = np.sort(own[:-1]) != np.sort(settled[:-1])  # the last token had no routes
        overruled += int(differs.any((1, 2)).sum())
        tokens += len(differs)
    return {"routing_overruled_frac": overruled / tokens} if tokens else {}


def support_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Return the mean size of the tokens' supports and, if the sampler knows it, their mean probability."""
    sizes, masses = [], []
    for episode in episodes:
        for call in () if episode.failure else episode.calls:
            if call.sample.supports is not None:
                sizes += [(episode, size) for size in call.sample.supports.sizes.tolist()]
                masses += [(episode, mass) for mass in call.sample.support_masses or ()]
    return weighted_mean("support_size", sizes) | weighted_mean("support_mass", masses)
