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
# Each set of columns makes a table's header, though it is no format by itself.
OWN_COLUMNS = ({"responses_create_params"}, {"rejected_response"}, {"request", "response"}, {"query", "response"})
_SHOWN_TO_THE_MODEL = ("system", "tools", "functions", "chat_template_kwargs")
_REASONS_FOR_A_CUT = ("length", "max_tokens", "model_context_window_exceeded", "incomplete", "content_filter")
_RESPONSE_KEYS = ("choices", "output", "role", "content", "stop_reason", "status")
_OUTPUT_TYPES = ("message", "reasoning", "function_call")
_SIDE_KEYS = frozenset(key for sides in PAIR_KEYS for key in sides)
_MAY_BE_JSON_TEXT = frozenset(("prompt", "completion", "response", *CHAT_KEYS, *_SIDE_KEYS))
_STARTS_LIKE_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def without_trace(record: Fields, use: Use) -> Fields:
    """Return a record with the conversation of its request and its response under `messages`, if it is such a trace."""
    own_keys = {normal_name(key): key for key in record}
    if _TRACE_KEYS.isdisjoint(own_keys):
        return record
    fields = {name: record[key] for name, key in own_keys.items()}
    request_key = next((key for key in _REQUEST_KEYS if _is_request(key, _parsed(fields.get(key)))), None)
    response = _response_in(fields)
    if request_key:
        is_nemo_gym = request_key == _REQUEST_KEYS[0]  # whose bare question is there for the reward
        for key in ("prompt", *CHAT_KEYS, *(() if is_nemo_gym else (*QUESTION_KEYS, "text"))):
            require(
                not is_filled(fields.get(key)),
                f"both {request_key} and {key} hold a prompt. Drop one with --ignore-keys {key} or --ignore-keys "
                f"{request_key}",
            )
        rest = dict(_parsed(fields[request_key]))
        fields |= _taken_from_request(rest)
        if use != "prompt":  # in RL, the user's own code may read the whole request
            fields[request_key] = rest
        if "expected_answer" in fields:
            fields.setdefault("answer", fields["expected_answer"])
    elif (
        response
        and fields.keys().isdisjoint(("prompt", *QUESTION_KEYS))
        and (fields.get("messages") or fields.get("input"))
    ):
        fields |= _taken_from_request(fields)
    elif is_filled(fields.get("messages")) and isinstance(fields.get("system"), list):
        fields["system"] = _text_of_blocks(fields["system"])
    else:
        return record

    if response and "messages" in fields:
        reply = [] if use == "prompt" else _reply_in(response)  # RL takes only the request
        for key in _RESPONSE_KEYS if response is fields else ("response",):
            fields.pop(key, None)
        fields["messages"] = _followed_by(structure_of("messages", fields["messages"]), reply)
    return {own_keys.get(name, name): value for name, value in fields.items()}


def _is_request(key: str, value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_question = isinstance(value.get("input"), str) and ("model" in value or key == _REQUEST_KEYS[0])
    return is_question or any(_all_have(value.get(key), "role", "type") for key in ("messages", "input"))


def _all_have(items: Any, *keys: str) -> bool:
    """Return whether a value is a list of objects, each of which has one of these keys."""
    if not (isinstance(items, list) and items):
        return False
    return all(isinstance(item, dict) and not item.keys().isdisjoint(keys) for item in items)


def _response_in(fields: Fields) -> Fields | None:
    """Return a whole response of OpenAI's two protocols or of Anthropic's: under `response`, or the record itself."""
    under_key = _parsed(fields.get("response"))
    in_a_batch = under_key.get("body") if isinstance(under_key, dict) else None
    for value in (under_key, in_a_batch, fields):
        if not isinstance(value, dict):
            continue
        is_anthropics = "stop_reason" in value and isinstance(value.get("content"), list)
        has_items = _all_have(value.get("output"), "type") and value["output"][0]["type"] in _OUTPUT_TYPES
        has_failed = value is not fields and value.get("error")
        if is_anthropics or has_items or has_failed or _all_have(value.get("choices"), "message"):
            return value
    return None


def _followed_by(history: Any, reply: list[Any]) -> Any:
    """Add a response's reply to its request's messages, unless a log has done so already."""
    last = history[-1] if isinstance(history, list) and history and isinstance(history[-1], dict) else {}
    if not (reply and last):
        return history
    if last.get("role") != "assistant":
        return [*history, *reply]
    require(
        isinstance(reply[-1], dict) and last.get("content") == reply[-1].get("content"),
        "its request ends in an assistant's turn, which the response may continue. If it does, give the request's "
        f"messages as prompt, and the rest as completion. {how_to_ignore('response')}",
    )
    return history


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


def _reply_in(response: Fields) -> list[Any]:
    """Return the messages or the items that a response adds to its request."""
    require(not response.get("error"), "its response is an error, and holds no reply. Remove such records")
    if _all_have(response.get("choices"), "message"):
        choices = response["choices"]
        require(len(choices) == 1, f"its response has {len(choices)} choices. Save a record for each one to learn")
        message, ending = choices[0]["message"], choices[0].get("finish_reason")
        is_refusal = isinstance(message, dict) and message.get("refusal") and not message.get("content")
        reply = [message | {"content": message["refusal"], "refusal": None} if is_refusal else message]
    elif "stop_reason" in response:
        reply, ending = [{"role": "assistant", "content": response.get("content")}], response["stop_reason"]
    else:
        reply, ending = response.get("output") or [], response.get("status")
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
        given = fields.pop(rejected[0])
        other = _parsed(given) if _roles_in(_parsed(given)) else given
        if rejected == ["rejected_messages"]:
            return fields | {"rejected": other}
        return fields | {"rejected": _with_other_reply(chosen, other)}
    if rejected and "response" in fields:
        return {"chosen": fields.pop("response"), "rejected": fields.pop(rejected[0]), **fields}
    if "query" in fields and "response" in fields:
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
