"""Open the records for which a run plays episodes: those of --data, or stand-ins if an environment makes the tasks."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from isograd.config.options.online import SamplingConfig
from isograd.core.errors import require
from isograd.data.base import DataSet
from isograd.data.held_out import is_bookkeeping, prompt_hash, task_hash
from isograd.data.raw_record import Fields
from isograd.data.read.in_memory import InMemory
from isograd.data.records.formats import Recognised, weight_of
from isograd.data.records.keys import IMAGE_KEYS
from isograd.data.sets import PromptSet, TaskSet
from isograd.data.spelling import normal_name
from isograd.data.store.tokens import Measures
from isograd.data.tokenize.chat import FaultHandler
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.rollout.players.pool import EnvironmentPool
from isograd.rollout.players.tools import ToolPlayer
from isograd.rollout.rewarded import RewardedSampler
from isograd.rollout.rewards.builtin import ANSWER_KEYS

_HELD_OUT_TASKS = 32  # for each environment, if nothing says how many
_FOR_ANY_TASK = ("environment", "seed", "reward_model", "extra_info", *ANSWER_KEYS)
_TASKS, _HELD_OUT = "<tasks>", "<held-out tasks>"


def open_prompts(
    config: SamplingConfig,
    encoder: Encoder,
    in_memory: Mapping[str, InMemory],
    episodes: RewardedSampler,
    held_out: bool,
) -> PromptSet:
    """Return the training or the held-out prompts, each checked as it is read."""
    if getattr(config, "agent", None):
        return TaskSet(config, encoder, episodes.check_record, held_out, in_memory)
    return _PlayedPrompts(config, encoder, in_memory, episodes, held_out)


def prompt_at(data: DataSet[Prompt], index: int) -> Prompt:
    """Return a data set's prompt, with its source and its record's number."""
    return replace(data[index], source=data.source_of(index), record=data.number_of(index))


def with_stand_in_records(config: SamplingConfig) -> tuple[SamplingConfig, dict[str, InMemory]]:
    """Return options and records for a run with no --data. A record only names its environment, and all take turns."""
    environments = getattr(config, "env", None)
    kinds = [{"environment": name} for name in environments] if isinstance(environments, dict) else [{}]

    def records(name: str, count: int) -> InMemory:
        return InMemory(name, [kinds[index % len(kinds)] for index in range(count)])

    changes: Fields = {"eval_split": None, "data": [_TASKS] if config.trains else []}
    if not config.eval_data and (config.has_held_out or not config.trains):
        changes["eval_data"] = [_HELD_OUT]
    in_memory = {
        _TASKS: records("tasks", math.lcm(config.batch_size, len(kinds))),
        _HELD_OUT: records(
            "held-out tasks",
            int(config.eval_split or (not config.trains and config.limit) or _HELD_OUT_TASKS * len(kinds)),
        ),
    }
    return config.model_copy(update=changes), in_memory


class _PlayedPrompts(PromptSet):
    """Checks each prompt as it is tokenised, so that an error names its line. With --env, a record may have none."""

    def __init__(
        self,
        config: SamplingConfig,
        encoder: Encoder,
        in_memory: Mapping[str, InMemory],
        episodes: RewardedSampler,
        held_out: bool,
    ) -> None:
        self._episodes = episodes
        is_passed_on = episodes.rewards.passes_on if episodes.rewards else None
        super().__init__(config, encoder, episodes.check_record, held_out, in_memory, is_passed_on)
        if self._are_tasks and self._needs_hashes and episodes.tools and not held_out:
            self._tell_seeded_tasks_apart(episodes.tools)

    def _recognise(self, fields: Fields, file: int) -> Recognised:
        if self._are_tasks:
            named = self._formats.named(fields)
            if not self._formats.fitting(named):
                self._require_no_hidden_prompt(fields, named)
                self._episodes.check_record(named)
                return Recognised("task", [], weight_of(named.get("weight")), named)
        return super()._recognise(fields, file)

    def _require_no_hidden_prompt(self, fields: Fields, named: Fields) -> None:
        """Check that every key of a record is accounted for, so that none can be a prompt under an unknown name."""
        assert self._episodes.tools is not None
        known = {*self._episodes.tools.pool_for(named).reset_names, *self._record_sources.columns, *_FOR_ANY_TASK}
        for key, value in fields.items():
            is_known = value in (None, "") or key in known or normal_name(key) in known or is_bookkeeping(key)
            require(
                is_known or key not in IMAGE_KEYS,
                f"the record has no prompt for its {key}. Add one, or make {key} a parameter of reset",
            )
            require(
                is_known,
                f"the record has no prompt in a known format, and reset does not name its key {key[:80]}. If that is "
                f"the prompt, add --columns question={key[:80]}. Otherwise make it a parameter of reset",
            )

    def _encode(self, number: int, record: Recognised, report: FaultHandler) -> tuple[list[Prompt], Measures]:
        prompts, measures = super()._encode(number, record, report)
        if record.contents and prompts:
            self._episodes.check_prompt(prompts[0])
        return prompts, measures

    def _tell_seeded_tasks_apart(self, tools: ToolPlayer) -> None:
        """Count each record as another task where an environment takes a seed, and all have one prompt or none."""
        seeded: dict[EnvironmentPool, dict[int, int]] = defaultdict(dict)  # the prompts, by record
        for number in range(len(self._records)):
            file, _, fields = self._records[number]
            if tools.seeds_the_task(named := self._formats.named(fields)):
                contents = self._recognise(fields, file).contents
                seeded[tools.pool_for(named)][number] = prompt_hash(contents, has_reply=False)
        for prompts in seeded.values():
            if len(set(prompts.values())) == 1:
                for number in prompts:
                    self._prompt_hashes[number] = task_hash({"seeded record": number})
