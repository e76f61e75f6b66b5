"""Define `isograd.Tool`, a tool that a JSON schema describes in place of type hints and a docstring."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from isograd.core.errors import InputError, require

_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")  # in OpenAI's, Anthropic's and MCP's form


class Tool:
    """Offers `function` to the model under a JSON schema, which is in OpenAI's, Anthropic's or MCP's form.

    The function may be sync or async, and gets the arguments of a call as keywords, unchecked.

    schema: the schema in the form that chat templates take.
    """

    def __init__(self, schema: Mapping[str, Any], function: Callable[..., Any]) -> None:
        require(isinstance(schema, Mapping) and callable(function), "write Tool(schema, function), with a dict first")
        described = schema.get("function", schema)
        name = described.get("name") if isinstance(described, Mapping) else None
        require(
            name and isinstance(name, str),
            'a tool\'s schema needs a name, as in {"name": "add", "description": "...", "parameters": {...}}',
        )
        require("properties" not in described, f"the schema of {name} must have its properties under parameters")
        parameters: Any = next((described[key] for key in _PARAMETER_KEYS if described.get(key)), {})
        require(isinstance(parameters, Mapping), f"the parameters of {name} must be a JSON schema, as a dict")
        described = {"name": name, "description": described.get("description") or ""}
        described["parameters"] = {"type": "object", "properties": {}, **parameters}
        try:
            self.schema = json.loads(json.dumps({"type": "function", "function": described}))
        except (TypeError, ValueError) as error:
            raise InputError(f"the schema of {name} is not JSON: {error}") from None
        self.function, self.__name__ = function, str(name)

    def __call__(self, /, **arguments: Any) -> Any:
        """Call the function."""
        return self.function(**arguments)
