"""Write a model card: the README.md that says where a model comes from and how it was trained."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from isograd.runs.card_mark import marked
from isograd.runs.layout import ADAPTER_CONFIG, CARD
from isograd.runs.result_record import ResultRecord, Stage


@contextmanager
def card_written(folder: Path, record: ResultRecord, is_scorer: bool) -> Iterator[None]:
    """Add a card to the model that this block saves. A card of the user's stays as it is, though PEFT would edit it."""
    file = folder / CARD
    users_own = file.read_bytes() if file.is_file() else None
    yield
    ours = _card(record, (folder / ADAPTER_CONFIG).exists(), is_scorer).encode(errors="replace")
    file.write_bytes(marked(ours) if users_own is None else users_own)


def _card(record: ResultRecord, is_adapter: bool, is_scorer: bool) -> str:
    """Return a card's text. It holds only what the record does, and so no path."""
    assert record.origin is not None
    origin = record.origin
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if is_scorer else "text-generation",
        "base_model": origin.name.partition("@")[0] if origin.is_on_hub else None,
        "datasets": list(dict.fromkeys(name for stage in record.stages for name in stage.hub_data)),
        "tags": ["isograd", *dict.fromkeys(stage.method for stage in record.stages)],
    } | origin.licence
    kind = "reward model" if is_scorer else "model"
    kind = f"LoRA adapter of a {kind}" if is_adapter else kind
    licence = origin.licence.get("license_name") or origin.licence.get("license")
    parts = [
        f"---\n{yaml.safe_dump({key: x for key, x in metadata.items() if x}, sort_keys=False)}---",
        f"# A {kind} {'trained' if record.stages else 'exported'} from {_code(origin.name)}",
        f"That model's licence is {_code(licence)}." if licence else "No licence was found for that model.",
        *(_section(number, stage) for number, stage in enumerate(record.stages, 1)),
    ]
    return "\n\n".join(parts) + "\n\n"


def _section(number: int, stage: Stage) -> str:
    lines = [f"## Stage {number}: isograd {stage.method}", ""]
    lines.append(f"- data: {', '.join(map(_code, stage.data)) or 'tasks that an environment made'}")
    lines += [f"- {name}: {_code(json.dumps(value, ensure_ascii=False))}" for name, value in stage.settings.items()]
    if stage.held_out:
        lines += ["", "| Held out | Before | After |", "|---|---|---|"]
    for name, figures in stage.held_out.items():
        cells = [_code(name).replace("|", "\\|"), *("" if figure is None else f"{figure:g}" for figure in figures)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _code(text: str) -> str:
    """Return Markdown that shows any text as it is, on one line."""
    text = " ".join(text.splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"
