"""Choose how the weights lie on the ranks: the fastest layout that fits in memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from isograd.core.errors import require
from isograd.engine.memory.footprint import Workload
from isograd.engine.memory.plan import Plan
from isograd.engine.memory.traffic import seconds_per_token
from isograd.parallel.mesh import RankLayout

_AS_FAST = 1.03  # the estimate cannot tell times apart that are closer than this


def layouts(
    workload: Workload, replicas: int | None, expert_parallel: int | None, must_shard: bool
) -> list[RankLayout]:
    """List the layouts of the workload's ranks that have the given sizes. A size of None is open.

    An open size keeps a group within a host, or makes it of whole hosts.
    """
    ranks, host, experts = workload.layout.ranks, workload.host_size, workload.model.experts.number
    fix = "Start the run with torchrun" if ranks == 1 else "Change one, or leave it to the plan"
    require(
        ranks % ((replicas or 1) * (expert_parallel or 1)) == 0,
        f"--replicas times --expert-parallel must divide the number of ranks, {ranks}. {fix}",
    )
    if (expert_parallel or 1) > 1:
        require(experts, "--expert-parallel needs a mixture whose experts transformers stacks in one module: remove it")
        require(experts % (expert_parallel or 1) == 0, f"--expert-parallel must divide the model's {experts} experts")
    found = []
    for shards in [ranks // replicas] if replicas else _divisors(ranks):
        is_aligned = shards % host == 0 or host % shards == 0
        if (replicas or is_aligned) and (shards > 1 or ranks == 1 or not must_shard):
            splits = [expert_parallel] if expert_parallel else [x for x in _divisors(experts or 1) if host % x == 0]
            found += [RankLayout(ranks, ranks // shards, split) for split in splits if shards % split == 0]
    require(found, f"with {replicas} replicas on {ranks} ranks, nothing is sharded: remove --shard")
    return found


def best_plan(workload: Workload, choices: list[RankLayout], plan_for: Callable[[Workload], Plan]) -> Plan:
    """Return the plan of the fastest layout that fits or, if none does, of the one that needs least memory.

    Of those that are as fast, it takes one that shards nothing, then one that shards within a host, and then the one
    that leaves most memory free.
    """
    plans = [plan_for(replace(workload, layout=layout)) for layout in choices]
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        return min(plans, key=lambda plan: plan.peak_bytes)

    def seconds(plan: Plan) -> float:
        own = replace(workload, layout=plan.layout)
        return seconds_per_token(own, plan.micro_batch_tokens, plan.activation_checkpointing)

    fastest = [plan for plan in fitting if seconds(plan) <= _AS_FAST * min(map(seconds, fitting))]
    return min(fastest, key=lambda x: (x.layout.shards > 1, x.layout.shards > workload.host_size, -x.stretch_limit))


def _divisors(number: int) -> Iterator[int]:
    return (divisor for divisor in range(1, number + 1) if number % divisor == 0)
