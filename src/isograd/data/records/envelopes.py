"""Bring a conversation out of what surrounds it: a request with its response, ms-swift's keys, or JSON text."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from isograd.core.errors import InputError, require
from isograd.data.raw_record import Fields
from isograd.data.records.keys import CHAT_KEYS, PAIR_KEYS, QUESTION_KEYS, Use
from isograd.data.records.tracking import how_to_ignore, is_filled
from isograd.data.spelling import normal_name, parse_structure, structure_of

# NeMo Gym, a client's log, OpenAI's batches and Anthropic's batches keep a request under these keys.
_REQUEST_KEYS = ("responses_create_params", "request", "body", "params")
_TRACE_KEYS = frozenset((*_REQUEST_KEYS, "response", "choices", "input", "system"))
OWN_COLUMNS = frozenset(("responses_create_params", "rejected_response", "query"))  # these make a table's header
_SHOWN_TO_THE_MODEL = ("system", "tools", "functions", "chat_template_kwargs")
_REASONS_FOR_A_CUT = ("length", "max_tokens", "incomplete", "content_filter")
_SIDE_KEYS = frozenset(key for sides in PAIR_KEYS for key in sides)
_MAY_BE_JSON_TEXT = frozenset(("prompt", "completion", "response", *CHAT_KEYS, *_SIDE_KEYS))
_STARTS_LIKE_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def without_trace(record: Fields, use: Use) -> Fields:
    """Return a record with the conversation of its request and its response under `messages`, if it is such a trace."""
    own_keys = {normal_name(key): key for key in record}
    if _TRACE_KEYS.isdisjoint(own_keys):
        return record
    fields = {name: record[key] for name, key in own_keys.items()}
    request_key = next((key for key in _REQUEST_KEYS if _is_request(_parsed(fields.get(key)))), None)
    if request_key:
        for key in ("prompt", *CHAT_KEYS):
            require(
                not is_filled(fields.get(key)),
                f"both {request_key} and {key} hold a prompt. Drop one with --ignore-keys {key} or --ignore-keys "
                f"{request_key}",
            )
        rest = dict(_parsed(fields.pop(request_key)))
        fields |= _taken_from_request(rest) | {request_key: rest}  # what is left is reported as unused
        if "expected_answer" in fields:
            fields.setdefault("answer", fields["expected_answer"])
    elif _is_request(fields) and (_is_response(fields) or _is_response(_parsed(fields.get("response")))):
        fields |= _taken_from_request(fields)
    elif _is_request(fields) and not isinstance(fields.get("system") or "", str):
        fields["system"] = _text_of_blocks(fields["system"])
    else:
        return record

    if _is_response(_parsed(fields.get("response"))):
        reply = _reply_in(_parsed(fields.pop("response")), use)
    else:
        reply = _reply_in({"choices": fields.pop("choices")}, use) if _is_response(fields) else []
    if reply:
        fields["messages"] = [*structure_of("messages", fields["messages"]), *reply]
    return {own_keys.get(name, name): value for name, value in fields.items()}


def _is_request(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_question = isinstance(value.get("input"), str) and value.keys().isdisjoint(QUESTION_KEYS)
    return is_question or isinstance(value.get("input"), list) or is_filled(value.get("messages"))


def _is_response(value: Any) -> bool:
    """Return whether a value is a whole response of OpenAI's two protocols, or of Anthropic's."""
    if not isinstance(value, dict):
        return False
    choices = value.get("choices")
    has_choices = isinstance(choices, list) and choices and isinstance(choices[0], dict) and "message" in choices[0]
    return bool(has_choices) or "stop_reason" in value or isinstance(value.get("output"), list)


def _taken_from_request(request: Fields) -> Fields:
    """Remove from a request all that the model is shown, and return it under the keys of a chat."""
    require(
        not request.get("previous_response_id"),
        "its request continues a previous_response_id, so the earlier turns are missing. Save the whole input",
    )
    turns = request.pop("messages", None) or request.pop("input")
    chat = {"messages": [{"role": "user", "content": turns}] if _is_plain_text(turns) else turns}
    if request.get("instructions"):
        chat["system"] = request.pop("instructions")
    chat |= {key: request.pop(key) for key in _SHOWN_TO_THE_MODEL if is_filled(request.get(key))}
    return chat | ({"system": _text_of_blocks(chat["system"])} if "system" in chat else {})


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(_parsed(value), list)


def _text_of_blocks(system: Any) -> Any:
    """Join Anthropic's blocks of a system prompt as `isograd serve` does."""
    if isinstance(system, list) and all(isinstance(block, dict) and "text" in block for block in system):
        return "\n".join(str(block["text"]) for block in system)
    return system


def _reply_in(response: Fields, use: Use) -> list[Any]:
    """Return the messages or the items that a response adds to its request. RL takes only the request."""
    if use == "prompt":
        return []
    if choices := response.get("choices"):
        require(len(choices) == 1, f"its response has {len(choices)} choices. Save a record for each one to learn")
        reply, ending = [choices[0]["message"]], choices[0].get("finish_reason")
    elif "stop_reason" in response:
        reply, ending = [{"role": "assistant", "content": response.get("content")}], response["stop_reason"]
    else:
        reply, ending = response["output"], response.get("status")
    require(
        ending not in _REASONS_FOR_A_CUT,
        f"its response was cut off ({ending}), and would teach the model to stop there. Remove such records",
    )
    return reply


def from_swift(record: Fields, use: Use) -> Fields:
    """Return a record that is in no known format with ms-swift's keys replaced by the usual ones."""
    fields = {normal_name(key): value for key, value in record.items() if value not in (None, "")}
    rejected = [key for key in ("rejected_response", "rejected_messages") if key in fields and use == "preference"]
    require(len(rejected) < 2, f"it has two rejected sides. {how_to_ignore('rejected_response')}")
    if "messages" in fields and rejected:
        chosen = fields["chosen"] = structure_of("messages", fields.pop("messages"))
        require(isinstance(chosen, list) and chosen, "messages must be a list of messages, with one at least")
        other = _parsed(fields.pop(rejected[0]))
        if rejected == ["rejected_messages"]:
            return fields | {"rejected": other}
        return fields | {"rejected": _with_other_reply(chosen, other)}
    if rejected and "response" in fields:
        return {"chosen": fields.pop("response"), "rejected": fields.pop(rejected[0]), **fields}
    if "query" in fields and ("response" in fields or use == "prompt"):
        return {"question": fields.pop("query"), **fields}
    return record


def _with_other_reply(chat: list[Any], reply: Any) -> list[Any]:
    """Replace a chat's last message with a text, or all that follows its last question with a list of messages."""
    roles = [message.get("role") if isinstance(message, dict) else None for message in chat]
    require(roles[-1] != "user", "messages must end in the chosen reply, which rejected_response replaces")
    if not isinstance(reply, list):
        return [*chat[:-1], {"role": "assistant", "content": reply}]
    last_question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    return [*chat[: last_question + 1], *reply]


def with_json_text_parsed(fields: Fields, mapped: Collection[str]) -> Fields:
    """Parse the conversations that a record from `Columns.named` stores as text. `mapped` are the keys of --columns."""
    for key in _MAY_BE_JSON_TEXT.intersection(fields):
        value = _parsed(fields[key])
        roles = _roles_in(value) if value is not fields[key] else []
        # A reply that holds other turns than the assistant's is a text that the model learns to write.
        is_reply = roles[:1] == ["assistant"] and isinstance(value, list)
        if is_reply if key in ("completion", "response") else roles:
            fields = fields | {key: value}
    if "text" in fields and "text" not in mapped and fields.keys().isdisjoint(_MAY_BE_JSON_TEXT):
        require(
            not _roles_in(_parsed(fields["text"])),
            "its text is a conversation in JSON. To train on it as a chat, add --columns messages=text. To train on "
            "the JSON itself, add --columns text=text",
        )
    return fields


def _roles_in(value: Any) -> list[Any]:
    """Return the roles of a list of messages, or of an object that holds one. Return none for any other value."""
    messages = value.get("messages") if isinstance(value, dict) else value
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return []
    roles = [message.get("role") or (message.get("value") and message.get("from")) for message in messages]
    has_content = any("content" in message or "value" in message for message in messages)
    return roles if has_content and all(roles) else []


def _parsed(value: Any) -> Any:
    """Return the object, or the list of objects, that a text holds. Return any other value as it is."""
    if isinstance(value, str) and _STARTS_LIKE_JSON.match(value):
        with suppress(InputError):
            return parse_structure(value)
    return value
