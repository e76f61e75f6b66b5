"""Switch reasoning off for a request that forbids it."""

from typing import Any

from isograd.core.errors import require
from isograd.templates.reasoning import find_markers
from isograd.templates.template import ANSWER, REASONING, THINKING_ON, Template, assistant

_THINKING_OFF = {"enable_thinking": False, "thinking": False, "thinking_mode": "chat", "reasoning_effort": "none"}


def options_without_reasoning(template: Template) -> dict[str, Any]:
    """Return the template options that switch reasoning off. Raise an error if the model reasons and has no switch."""
    # A text value counts only if the template names it: gpt-oss's prints any effort, and the model reasons anyway.
    options: dict[str, Any] = {
        name: value
        for name, value in _THINKING_OFF.items()
        if name in template.variables and (value is False or value in template.keys)
    }
    prompt = template.probe(add_generation_prompt=True, **options)
    switched_on: dict[str, Any] = {name: THINKING_ON[name] for name in options}
    prompt_if_on = template.probe(add_generation_prompt=True, **switched_on)

    markers = find_markers(template)
    has_reasoning = markers.end in template.source or REASONING in template.probe(assistant(ANSWER, REASONING))
    may_reason = markers.is_open(prompt) or (has_reasoning and prompt == prompt_if_on)
    require(
        markers.is_closed(prompt) or not may_reason,
        "the request forbids reasoning, but the chat template is that of a model that reasons, and has no "
        "enable_thinking to switch that off. Leave out thinking, or the reasoning effort",
    )
    return options
