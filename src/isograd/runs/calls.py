"""Store an episode's model calls in space that is linear in its length, and restore their whole prompts."""

from collections.abc import Iterable, Iterator

from isograd.runs.logs import Row


def compact_calls(calls: Iterable[Row]) -> Iterator[Row]:
    """Replace each later call's `prompt_ids` by `kept`, the ids that it shares with the call before, and `new_ids`."""
    before: list[int] | None = None
    for call in calls:
        prompt = call["prompt_ids"]
        if before is None:
            yield call
        else:
            kept = _shared_length(before, prompt)
            yield {"kept": kept, "new_ids": prompt[kept:]} | {key: x for key, x in call.items() if key != "prompt_ids"}
        before = [*prompt, *call["completion_ids"]]


def whole_calls(calls: Iterable[Row]) -> Iterator[Row]:
    """Give each call its whole `prompt_ids`. In a log of version 1, each has them already."""
    before: list[int] = []
    for call in calls:
        prompt = call["prompt_ids"] if "prompt_ids" in call else before[: call["kept"]] + call["new_ids"]
        yield {"prompt_ids": prompt} | {key: value for key, value in call.items() if key not in ("kept", "new_ids")}
        before = prompt + call["completion_ids"]


def _shared_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
