"""Implement `--reward` for sft and dpo: an evaluation also samples replies to the held-out prompts, and scores them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from typing_extensions import override

from isograd.config.options.method import MethodConfig
from isograd.core.errors import located, require
from isograd.data.read.in_memory import InMemory
from isograd.data.records.contents import Chat, Content, Text
from isograd.data.records.formats import Recognised, Use
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.engine.policy import Policy
from isograd.rollout.rewarded import RewardedSampler
from isograd.rollout.rewards.builtin import ground_truth
from isograd.rollout.source import Batch, RecordSource, TrainerState
from isograd.sequences.example import Example


class RewardedRecordSource(RecordSource):
    """Supplies batches from a data set. Its held-out batch also has the policy's own replies, with their rewards."""

    def __init__(
        self,
        config: MethodConfig,
        encoder: Encoder,
        in_memory: Mapping[str, InMemory],
        use: Use,
        episodes: RewardedSampler,
    ) -> None:
        super().__init__(config, encoder, in_memory, use)
        self._encoder, self._episodes = encoder, episodes
        self._prompts: list[Prompt] = []

    @override
    def tokenize(self, used: np.ndarray) -> None:
        super().tokenize(used)
        for index in range(len(self.eval_data)):
            place, record = self.eval_data.recognised(index)
            with located(f"{place}, for its reward"):
                prompt = self._prompt(record)
            source, number = self.eval_data.source_of(index), self.eval_data.number_of(index)
            self._prompts.append(replace(prompt, source=source, record=number))

    @override
    def check(self) -> None:
        self._episodes.check(max(len(prompt.ids) for prompt in self._prompts))

    @override
    def held_out(self, policy: Policy, state: TrainerState) -> Batch:
        episodes = self._episodes.play_held_out(self._prompts, policy, state)
        metrics = self._episodes.held_out_metrics(episodes)
        return replace(super().held_out(policy, state), episodes=episodes, metrics=metrics)

    @override
    def close(self) -> None:
        super().close()
        self._episodes.close()

    def _prompt(self, record: Recognised) -> Prompt:
        """Return what precedes a record's last reply. If the record has no answer of its own, that reply is one."""
        content, reply = _split_off_reply(record.contents[0], self._encoder.tokenizer)
        fields = record.fields | ({"answer": reply} if ground_truth(record.fields) is None else {})
        self._episodes.check_record(fields)
        weight = record.weight if record.desirable else 0.0
        prompt = self._encoder.prompt(replace(record, contents=[content], fields=fields, weight=weight))
        require(len(prompt.ids) < self._encoder.max_length, "the prompt leaves no room for a reply. Raise --max-length")
        self._episodes.check_prompt(prompt)
        return prompt


def _split_off_reply(content: Content, tokenizer: Any) -> tuple[Content, str]:
    """Return what the model reads before a record's last reply, and the text of that reply."""
    if isinstance(content, Text):
        require(content.prompt, "it is plain text, with no prompt to reply to. Remove --reward")
        return Text(content.prompt), content.completion
    if isinstance(content, Example):
        require(len(content.targets), "it has no reply")
        prompt = Example.from_completion(content.input_ids[: content.positions[0] + 1], [])
        return prompt, tokenizer.decode(content.targets, skip_special_tokens=True)
    last = max((index for index, turn in enumerate(content.messages) if turn["role"] == "assistant"), default=0)
    require(last, "it has no reply that follows a prompt")
    earlier, reply = content.messages[:last], content.messages[last]["content"]
    if content.prefill and last == content.start:
        opened: Chat = content._replace(messages=[*earlier, {"role": "assistant", "content": content.prefill}], start=0)
        return opened, reply.removeprefix(content.prefill)
    return content._replace(messages=earlier, start=0, prefill=""), reply
