"""Hold the records of `--agent`. The agent writes its own prompts, so a record may contain anything."""

from dataclasses import replace

from isograd.data.raw_record import Fields
from isograd.data.records.formats import Recognised, weight_of
from isograd.data.sets import Prompts
from isograd.data.tokenize.chat import Report
from isograd.data.tokenize.encoder import Prompt


class Tasks(Prompts):
    """Holds an agent's tasks. Only a record in a known format has a prompt, which the rewards and the logs use.

    The agent gets every key, and the model sees only what the agent sends, so no key or template causes a refusal.
    """

    def _recognise(self, fields: Fields) -> Recognised:
        named = self._formats.named(fields)
        if self._formats.fitting(named):
            return replace(super()._recognise(fields), faults=())
        if self._check:
            self._check(named)
        return Recognised("task", [], weight_of(named.get("weight")), named)

    def _encode(self, index: int, record: Recognised, report: Report) -> Prompt:
        if record.contents:
            return super()._encode(index, record, report._replace(fault=report.notice))
        self.lengths.append(0)
        return Prompt([], "", record.weight, record.fields)
