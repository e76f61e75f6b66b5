"""Run a tool loop on OpenAI's Chat Completions API. See docs/rl.md."""

import json

from openai import OpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": NUMBERS}}]


def run_tool(function):
    """Run a tool call. A bad call is the model's own mistake, so it reads the error and the episode goes on."""
    try:
        arguments = json.loads(function.arguments)
        return str(arguments["a"] + arguments["b"])
    except (KeyError, TypeError) as error:
        return repr(error)


def play(record, base_url, api_key):
    messages = [{"role": "user", "content": record["question"]}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(4):
            reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS).choices[0].message
            if not reply.tool_calls:
                return float(record["answer"] in reply.content)
            messages.append(reply)
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": run_tool(call.function)})
    return 0.0
