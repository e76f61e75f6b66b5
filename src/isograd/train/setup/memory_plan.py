"""Plan a run's layout and memory from its options, its data and its models' configs, with no weights loaded."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from isograd.config.options.method import MethodConfig
from isograd.core.errors import InputError, notify, require
from isograd.engine.build import Loader
from isograd.engine.memory.budget import SMALLER_STATE
from isograd.engine.memory.footprint import ModelSize, TowerSize, Workload
from isograd.engine.memory.free import free_bytes
from isograd.engine.memory.layouts import best_plan, layouts
from isograd.engine.memory.plan import FAST_BUDGET, Plan, make_plan, size_text
from isograd.engine.optimizers import states_per_weight
from isograd.loading.in_memory import LoadedModel
from isograd.loading.pretrained import Pretrained
from isograd.lora.targets import LoraTargets
from isograd.parallel.launch import own_device
from isograd.parallel.mesh import RankLayout
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method

_GPUS_OF_A_HOST = 8
_GIB_OF_LIBRARIES = 1  # what CUDA and NCCL take of a GPU
_CLUSTER_SIZES = (1, 2, 4, *range(_GPUS_OF_A_HOST, 1025, _GPUS_OF_A_HOST))


def plan_run(config: MethodConfig, inputs: Inputs, method: Method) -> Plan:
    """Return the layout and the memory plan, and warn if memory is tight. Call it on every rank, after tokenising."""
    device, ranks = own_device(config), inputs.ranks
    workload = _workload(config, inputs, method, device.type)
    workload = replace(workload, layout=RankLayout(ranks.size), host_size=ranks.host_size)
    shared = min(ranks.gather(_shared_with_caller(config, inputs.model, device, workload.dtype)))
    plan = _best_plan(config, method, workload, free_bytes(device, ranks), shared)

    usual_budget = config.micro_batch_tokens or FAST_BUDGET[device.type]
    turns_checkpointing_on = plan.activation_checkpointing and not config.activation_checkpointing
    if plan.peak_bytes > plan.free_bytes:
        fix = "lower --micro-batch-tokens or --max-length" if config.micro_batch_tokens else "lower --max-length"
        notify(f"memory may run out: {plan.summary()}. To need less, {fix}, {SMALLER_STATE}")
    elif plan.micro_batch_tokens < usual_budget or turns_checkpointing_on:
        notify(f"memory is tight: {plan.summary()}")
    _notify_if_gathering_cannot_fit(workload, plan, method)
    return plan


def plan_for_cluster(config: MethodConfig, inputs: Inputs, method: Method) -> Plan:
    """Return the plan for --ranks GPUs that are not here. If the run would not fit, say how many it needs."""
    assert config.ranks is not None and config.gpu_gib is not None
    workload, free = _workload(config, inputs, method, "cuda"), int((config.gpu_gib - _GIB_OF_LIBRARIES) * 2**30)

    def plan_on(ranks: int) -> Plan:
        require(ranks % config.context_parallel == 0, f"--context-parallel must divide the number of ranks, {ranks}")
        on_ranks = replace(workload, layout=RankLayout(ranks), host_size=math.gcd(ranks, _GPUS_OF_A_HOST))
        return _best_plan(config, method, on_ranks, free)

    def fits_on(ranks: int) -> bool:
        with suppress(InputError):  # the stated sizes do not divide this number
            return plan_on(ranks).fits
        return False

    plan = plan_on(config.ranks)
    if not plan.fits:
        needed = next(filter(fits_on, _CLUSTER_SIZES), None)
        fix = f"It needs {needed}" if needed else "No number does: lower --max-length, or raise --context-parallel"
        notify(f"the run does not fit on {config.ranks} GPUs of {config.gpu_gib:g} GiB. {fix}")
    _notify_if_gathering_cannot_fit(workload, plan, method)
    return plan


def _workload(config: MethodConfig, inputs: Inputs, method: Method, device_type: str) -> Workload:
    size = _policy_size(config, inputs.model)
    return Workload(
        size,
        device_type,
        getattr(torch, config.dtype or ("bfloat16" if device_type == "cuda" else "float32")),
        optimizer_states=states_per_weight(config, size),
        bitwise=config.bitwise,
        frozen_models=[_frozen_size(source, inputs.loader) for source in method.frozen_models],
        versions=config.versions_kept,
        reward_models=[_frozen_size(source, inputs.loader) for source in inputs.reward_models],
        tower=_tower_size(config, inputs, method) if inputs.may_see_images() else None,
    )


def _best_plan(config: MethodConfig, method: Method, workload: Workload, free: int, shared: int = 0) -> Plan:
    """Choose a layout that the options allow. `shared` bytes are the caller's, unless they are sharded."""
    sizes = method.unit_sizes()

    def plan_for(laid_out: Workload) -> Plan:
        return make_plan(
            laid_out,
            free + (shared if laid_out.layout.shards == 1 else 0),
            sizes.longest,
            stretched=sizes.stretched if config.share_prefixes else 0,
            context_size=config.context_parallel,
            micro_batch_tokens=config.micro_batch_tokens,
            activation_checkpointing=config.activation_checkpointing,
        )

    replicas = config.replicas if config.may_shard else workload.layout.ranks
    expert_parallel = 1 if config.compile else config.expert_parallel
    return best_plan(
        workload, layouts(workload, replicas, expert_parallel, bool(config.shard and config.may_shard)), plan_for
    )


def _notify_if_gathering_cannot_fit(workload: Workload, plan: Plan, method: Method) -> None:
    """Warn if a rank has no room, beside its shards, for the unsharded weights that the built-in sampler needs."""
    footprint = plan.footprint
    shards = footprint.weights + footprint.optimizer + footprint.frozen_models
    needed = shards + workload.model.weights * workload.dtype.itemsize
    needed += footprint.versions * (1 + plan.layout.shards)  # the weights that --lag keeps are gathered too
    if method.uses_builtin_sampler and plan.layout.shards > 1 and needed > plan.free_bytes:
        notify(
            "memory may run out: the built-in sampler gathers the whole model on every rank, which then holds at least "
            f"{size_text(needed)} of the {size_text(plan.free_bytes)} that are free. Sample with vLLM: give "
            "--start-vllm or, on several hosts, --sampler-url"
        )


def _policy_size(config: MethodConfig, source: Pretrained) -> ModelSize:
    model = source.skeleton()
    if config.lora_targets and not config.resume:
        _check_targets(config.lora_targets, source, model)
    if config.lora_rank and not source.has_adapter:
        size = ModelSize.of(model).with_lora(model, config.lora_rank, config.lora_targets, config.lora_whole or ())
    else:
        size = ModelSize.of(model, [weight for weight in model.parameters() if weight.requires_grad])
    return size.quantised(model, config.quantize)


def _tower_size(config: MethodConfig, inputs: Inputs, method: Method) -> TowerSize:
    largest = max(int(data.measures.pixel_values.max(initial=0)) for data in method.source.data_sets)
    stock = inputs.model.whole_model().skeleton()
    stock = stock.get_base_model() if hasattr(stock, "peft_config") else stock
    return TowerSize.of(stock, config.train_tower, largest, copies=1 + len(method.frozen_models))


def _frozen_size(source: Pretrained, loader: Loader) -> ModelSize:
    model = source.skeleton()
    return ModelSize.of(model).quantised(model, loader.quantize_of(source))


def _check_targets(targets: list[str], source: Pretrained, model: Any) -> None:
    """Check --lora-targets before the weights load. If the model has an adapter, they must be that adapter's."""
    named = LoraTargets(source.merged().skeleton() if source.has_adapter else model).named(targets)
    if source.has_adapter:
        require(
            set(named) == {*model.targeted_module_names, *model.targeted_parameter_names},
            "training continues in the adapter, which has other targets: remove lora_targets",
        )


def _shared_with_caller(config: MethodConfig, source: Pretrained, device: torch.device, dtype: torch.dtype) -> int:
    """Return the bytes of a loaded model's frozen weights that the run uses in place, without copying them."""
    if not isinstance(source, LoadedModel) or config.quantize:
        return 0
    frozen = [weight for weight in source.module.parameters() if config.lora_rank or not weight.requires_grad]
    return sum(weight.nbytes for weight in frozen if weight.device == device and weight.dtype == dtype)
