"""Run an environment of verifiers 0.3, whose rubric gives the reward. See docs/rl.md."""

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def correct(completion, answer):
    return float(answer in (completion[-1]["content"] or "")) if completion else 0.0


# verifiers requires a data set, though the records come from --data.
questions = Dataset.from_list([{"question": "What is 1 + 1?", "answer": "2"}])
env = vf.ToolEnv(dataset=questions, tools=[add], rubric=vf.Rubric([correct]), max_turns=4)


async def play(record, base_url, api_key):
    task = {"prompt": [{"role": "user", "content": record["question"]}], "answer": record["answer"], "example_id": 0}
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        output = await env.run_rollout(task, vf.OpenAIChatCompletionsClient(client), "policy", sampling_args={})
    return output["reward"]
