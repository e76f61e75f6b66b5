"""Run an agent of the OpenAI Agents SDK, on its default Responses API. See docs/rl.md."""

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, OpenAIProvider, RunConfig, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


agent = Agent(name="calculator", model="policy", tools=[add])


async def play(record, base_url, api_key):
    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    config = RunConfig(model_provider=provider, tracing_disabled=True)  # or it uploads traces to OpenAI
    try:
        result = await Runner.run(agent, record["question"], run_config=config, max_turns=4)
    except (MaxTurnsExceeded, ModelBehaviorError):  # the model went on too long, or called an unknown tool
        return 0.0
    return float(record["answer"] in result.final_output)
