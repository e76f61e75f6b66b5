"""Run a tool loop on Anthropic's Messages API, with streaming. See docs/rl.md."""

from anthropic import AsyncAnthropic

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"name": "add", "description": "Add two numbers.", "input_schema": NUMBERS}]


def run_tool(call):
    """Run a tool call. A bad call is the model's own mistake, so it reads the error and the episode goes on."""
    result = {"type": "tool_result", "tool_use_id": call.id}
    try:
        return result | {"content": str(call.input["a"] + call.input["b"])}
    except (KeyError, TypeError) as error:
        return result | {"content": repr(error), "is_error": True}


async def play(record, base_url, api_key):
    messages = [{"role": "user", "content": record["question"]}]
    async with AsyncAnthropic(base_url=base_url, api_key=api_key) as client:
        for _ in range(4):
            async with client.messages.stream(model="policy", max_tokens=256, messages=messages, tools=TOOLS) as stream:
                reply = await stream.get_final_message()
            results = [run_tool(block) for block in reply.content if block.type == "tool_use"]
            if not results:
                return float(record["answer"] in reply.content[-1].text)
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return 0.0
