"""Make the options that a model was trained with the defaults of its chat template."""

import re
from collections.abc import Mapping
from typing import Any

from isograd.config.options.data import options_read_by

_DEFAULT_LINE = re.compile(r"\{# as trained #\}\{% set (\w+) = .* %\}\n")


def set_template_defaults(tokenizer: Any, options: Mapping[str, Any]) -> Any:
    """Change the tokenizer's templates so that they use these options unless their caller gives others."""
    templates, always_given = tokenizer.chat_template, tokenizer.special_tokens_map
    if options and isinstance(templates, dict):
        tokenizer.chat_template = {name: _with_defaults(x, options, always_given) for name, x in templates.items()}
    elif options and templates:
        tokenizer.chat_template = _with_defaults(templates, options, always_given)
    return tokenizer


def _with_defaults(template: str, options: Mapping[str, Any], always_given: Mapping[str, Any]) -> str:
    """Put a line that renders as nothing at the top of the template for each default, replacing any earlier one."""
    lines = {}
    while earlier := _DEFAULT_LINE.match(template):
        lines[earlier[1]] = earlier[0]
        template = template[earlier.end() :]
    for name, value in options_read_by(template, options).items():
        if name in always_given:  # transformers passes the special tokens to every template
            expression = repr(value)
        elif name == "documents":  # transformers passes None if there are none
            expression = f"documents or {value!r}"
        else:
            expression = f"{name} if {name} is defined else {value!r}"
        lines[name] = f"{{# as trained #}}{{% set {name} = {expression} %}}\n"
    return "".join(lines[name] for name in sorted(lines)) + template
