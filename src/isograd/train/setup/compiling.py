"""Decide whether a run compiles its training passes and its decoding."""

import math
from statistics import fmean

import torch

from isograd.config.options.method import MethodConfig
from isograd.config.options.online import SamplingConfig
from isograd.engine.memory.footprint import ModelSize
from isograd.models.compiled import Compile
from isograd.parallel.launch import own_device
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method

# These were measured on a CPU, and rounded so as to err towards not compiling. See benchmarks/README.md.
_SECONDS_TO_COMPILE = 90
_FLOPS_OF_A_THREAD = 60e9
_SHARE_SAVED_IN_TRAINING = 0.08
_SECONDS_SAVED_IN_DECODING = 5e-4  # for each layer and token
_TYPICAL_REPLY = 0.5  # as a share of the longest allowed reply


def choose_compiled(config: MethodConfig, inputs: Inputs, method: Method, steps: int) -> Compile:
    """Follow --compile if it is given. Otherwise compile what should win back its compile time in the `steps` left.

    The estimate reads no clock, so a run that is repeated makes the same choice.
    """
    if config.compile is not None:
        return Compile(config.compile, config.compile)
    if inputs.loader.layout.expert_parallel > 1:
        return Compile()
    if config.bitwise or config.quantize or own_device(config).type != "cpu":  # the gain on a GPU has not been measured
        return Compile()

    size = ModelSize.of(inputs.model.skeleton())
    records, record_length = min(config.batch_size, len(method.source.data)), fmean(method.source.data.lengths)
    tokens = records * record_length
    decoding_steps = 0.0
    if isinstance(config, SamplingConfig):
        longest_reply = min(config.max_new_tokens, max(inputs.encoder.max_length - record_length, 0))
        rows, reply = records * config.group_size, _TYPICAL_REPLY * longest_reply
        tokens += rows * reply
        if method.uses_builtin_sampler:
            batches = math.ceil(rows / inputs.ranks.size / config.sampler_rows)
            decoding_steps = steps / config.passes_per_round * batches * reply
    flops = 6 * size.layers * size.layer * tokens * steps / inputs.ranks.size
    saved_in_training = _SHARE_SAVED_IN_TRAINING * flops / (_FLOPS_OF_A_THREAD * torch.get_num_threads())
    saved_in_decoding = _SECONDS_SAVED_IN_DECODING * size.layers * decoding_steps
    return Compile(saved_in_training > _SECONDS_TO_COMPILE, saved_in_decoding > _SECONDS_TO_COMPILE)
