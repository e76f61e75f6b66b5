"""Honouring a request that forbids the model to reason."""

from typing import Any

from isograd.core.errors import require
from isograd.templates.reasoning import find_markers
from isograd.templates.template import ANSWER, REASONING, Template, assistant

_SWITCHES = ("enable_thinking", "thinking")


def options_without_reasoning(template: Template) -> dict[str, Any]:
    """The template's options that switch reasoning off. A template with reasoning and no switch is refused."""
    options: dict[str, Any] = {name: False for name in _SWITCHES if name in template.variables}
    markers = find_markers(template)
    prompt = template.probe(add_generation_prompt=True, **options)
    has_reasoning = markers.end in template.source or REASONING in template.probe(assistant(ANSWER, REASONING))
    is_switched_off = prompt != template.probe(add_generation_prompt=True, **dict.fromkeys(options, True))
    require(
        markers.is_closed(prompt) or not (markers.is_open(prompt) or (has_reasoning and not is_switched_off)),
        "the request forbids reasoning, but the chat template is that of a model that reasons, and has no "
        "enable_thinking to switch that off. Leave out thinking, or the reasoning effort",
    )
    return options
