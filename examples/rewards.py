"""Define a reward with verl's signature. TRL's signature, (prompts, completions, **columns), works as well."""

import re


def closeness(data_source: str, solution_str: str, ground_truth: str, extra_info: dict) -> float:
    """Give 1 for the right number, less for a near one, and 0 at a distance of 40 or for anything but a number."""
    if not re.fullmatch(r"[0-9]{1,6}", solution_str.strip()):
        return 0.0
    distance = abs(int(solution_str) - int(ground_truth))
    return 1.0 if distance == 0 else 0.5 * max(0.0, 1 - distance / 40)
