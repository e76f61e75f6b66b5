"""Define the tool demo's task: questions about an office whose directory only two tools can read.

The demo copies this file into its run folder. Every record has an office of its own, so nothing can be memorised.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

Record = dict[str, Any]

NAMES = """Adam Alan Alex Alice Amy Andrew Ann Arthur Barbara Ben Bill Bob Brian Bruce Carl Carol Charles Chris Daniel
David Edward Emily Emma Eric Frank Fred Gary George Grace Harry Helen Henry Jack Jacob James Jane Jason Jeff Jim Joe
John Julia Karen Kate Kevin Kim Laura Leo Linda Lisa Louis Lucy Maria Mark Martin Mary Max Michael Nancy Nick Oliver
Patrick Paul Peter Philip Rachel Richard Robert Roger Ruth Ryan Sam Sarah Scott Simon Steve Susan Tim Victor Walter
""".split()  # noqa: SIM905
ROOMS = ("Red", "Blue", "Green", "Gold", "Silver", "Orange", "Purple", "Yellow", "Oak", "Pine", "Lake", "Garden")
STAFF = 6

# For each kind of question: its text, and the tools that answer it, each called with the result of the one before.
KINDS = {
    "boss": ("Who is the boss of {}?", ("boss",)),
    "room": ("Where does {} sit?", ("room",)),
    "room_of_boss": ("Which room does {}'s manager have?", ("boss", "room")),
}

# SmolLM2's own template has no place for tools. This one spends few tokens on them.
CHAT_TEMPLATE = r"""
{%- if tools -%}
    {{- '<|im_start|>system\nTools:' -}}
    {%- for tool in tools -%}
        {{- ' ' + tool.function.name + '(' + tool.function.parameters.properties | join(', ') + ')' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
    {%- if message.role == 'assistant' -%}
        {{- message.content -}}
        {%- for call in message.tool_calls or [] -%}
            {{- call.function.name + '(' -}}
            {%- for key, value in call.function.arguments.items() -%}
                {{- key }}: {{ value }}{{ '' if loop.last else ', ' -}}
            {%- endfor -%}
            {{- ')' -}}
        {%- endfor -%}
        {{- '<|im_end|>' -}}
    {%- elif message.role == 'tool' -%}
        {{- 'Result: ' + message.content + '\n' -}}
    {%- else -%}
        {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' -}}
        {{- '<|im_start|>assistant\n' if message.role == 'user' else '' -}}
    {%- endif -%}
{%- endfor -%}
"""
# This template parses `boss(name: Ann)` as a call.
RESPONSE_TEMPLATE = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open_pattern": r"(?P<name>\w+)\(",
            "close": ")",
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"line_sep": ","},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


class Office:
    """Offers the tools, as an environment in TRL's form: every public method other than `reset` is a tool."""

    def reset(self, directory: dict[str, list[str]], **_: Any) -> None:
        """Start an episode. The record's `directory` gives each person's boss and room."""
        self._directory = directory

    def boss(self, name: str) -> str:
        """Look up whom a person reports to.

        Args:
            name: The person's first name.
        """
        return self._directory[name][0]

    def room(self, name: str) -> str:
        """Look up where a person sits.

        Args:
            name: The person's first name.
        """
        return self._directory[name][1]


def correct(
    completions: list[list[Record]], answer: list[str], kind: list[str], log_metric: Callable[..., None], **_: Any
) -> list[float]:
    """Give 1 if the episode ends in the exact answer, and log the accuracy on each kind of question."""
    endings = [messages[-1]["content"].strip() if messages else "" for messages in completions]
    scores = [float(ending == f"Answer: {truth}") for ending, truth in zip(endings, answer, strict=True)]
    for name in dict.fromkeys(kind):
        own = [score for score, other in zip(scores, kind, strict=True) if other == name]
        log_metric(name, sum(own) / len(own))
    return scores


def question(kind: str, names: list[str], chance: random.Random) -> Record:
    """Return a record that asks about the first person of a new office."""
    staff, rooms = chance.sample(names, STAFF), chance.sample(ROOMS, STAFF)
    directory = {name: [staff[(index + 1) % STAFF], rooms[index]] for index, name in enumerate(staff)}
    text, plan = KINDS[kind]
    _, answer = _follow(plan, directory)
    prompt = [{"role": "user", "content": text.format(staff[0])}]
    return {"prompt": prompt, "kind": kind, "directory": directory, "answer": answer}


def demonstration(record: Record, plan: tuple[str, ...]) -> Record:
    """Return a chat that calls the tools of `plan`, whatever the question, and answers with the last result."""
    messages, result = _follow(plan, record["directory"])
    answer = {"role": "assistant", "content": f"Answer: {result}"}
    tools = [get_json_schema(tool) for tool in (Office().boss, Office().room)]
    return {"messages": [*record["prompt"], *messages, answer], "tools": tools}


def write(folder: Path, seed: int, demonstrations: int, questions: int, held_out: int) -> None:
    """Write two templates, and three data sets that cycle through the kinds. Held-out names are never trained on."""
    chance = random.Random(seed)
    names = chance.sample(NAMES, len(NAMES))
    unseen, seen = names[:20], names[20:]
    kinds, plans = list(KINDS), [plan for _, plan in KINDS.values()]

    def ask(count: int, names: list[str]) -> list[Record]:
        return [question(kinds[index % 3], names, chance) for index in range(count)]

    # Every nine demonstrations pair each kind with each plan, so they teach how to call, and not what to call.
    shown = [demonstration(record, plans[index // 3 % 3]) for index, record in enumerate(ask(demonstrations, seen))]
    data_sets = {"warm_start": shown, "train": ask(questions, seen), "held_out": ask(held_out, unseen)}
    for name, records in data_sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.lstrip())
    (folder / "response_template.json").write_text(json.dumps(RESPONSE_TEMPLATE, indent=2) + "\n")


def _follow(plan: tuple[str, ...], directory: dict[str, list[str]]) -> tuple[list[Record], str]:
    """Call the tools in turn, starting from the first person. Return the messages and the last result."""
    office, messages, value = Office(), [], next(iter(directory))
    office.reset(directory)
    for tool in plan:
        call = {"type": "function", "function": {"name": tool, "arguments": {"name": value}}}
        value = getattr(office, tool)(value)
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": value}]
    return messages, value
