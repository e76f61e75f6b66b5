"""Define the task of `isograd demo --task images`: read the digit on a ticket, and name the desk that serves it.

The rule for the desks is made up, and no prompt states it, so the model can learn it only from rewards. Every prompt
has the same text, so a model that does not see the ticket is right once in eight times.
"""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

QUESTION = "What number is on this ticket?"
DESKS = {"2": "A", "3": "C", "4": "B", "5": "D", "6": "C", "7": "A", "8": "D", "9": "B"}
PIXELS = 256
_INKS = ("black", "navy", "darkred", "darkgreen", "purple")


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Give 1 for the right digit and desk, as in "7 A", and otherwise 0."""
    return [float(reply[-1]["content"].strip() == right) for reply, right in zip(completions, answer, strict=True)]


def write(folder: Path, seed: int, tickets: int, held_out: int) -> None:
    """Draw the tickets, and write the records: the warm start's, the questions, and the held-out and blank ones."""
    draw = random.Random(seed)
    (folder / "tickets").mkdir(exist_ok=True)

    def questions(name: str, count: int, is_blank: bool = False) -> list[dict[str, str]]:
        records = []
        for number in range(count):
            digit, path = [*DESKS][number % len(DESKS)], f"tickets/{name}-{number}.png"
            _ticket(draw, "" if is_blank else digit).save(folder / path)
            records.append({"question": QUESTION, "image": path, "answer": f"{digit} {DESKS[digit]}"})
        return records

    train, desks = questions("train", tickets), sorted(set(DESKS.values()))
    # Each digit is shown with each desk equally often, so the warm start teaches the form and not the rule.
    warm_start = [record | {"answer": f"{record['answer'][0]} {desk}"} for record in train for desk in desks]
    files = {"warm_start": warm_start, "train": train, "held_out": questions("held-out", held_out)}
    files["blank"] = questions("blank", len(DESKS), is_blank=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def _ticket(draw: random.Random, digit: str) -> Image.Image:
    paper = tuple(draw.randint(215, 255) for _ in range(3))
    ticket = Image.new("RGB", (PIXELS, PIXELS), paper)
    centre = draw.uniform(0.4, 0.6) * PIXELS, draw.uniform(0.4, 0.6) * PIXELS
    font = ImageFont.load_default(draw.uniform(0.55, 0.8) * PIXELS)
    ImageDraw.Draw(ticket).text(centre, digit, draw.choice(_INKS), font, anchor="mm")
    return ticket
