"""Train SmolLM2-135M-Instruct on two environments at once, on two CPU cores: python examples/tasks/train.py

It needs the extra `mcp`. SFT first shows the model how to call a tool, on calls that ignore what was asked. GRPO then
has to find out which call is the right one.
"""

import random
import shlex
import sys
from pathlib import Path

from environments import COMPLAINTS, DIRECTORY, QUESTIONS, Lights, Office, right_answer

import isograd

HERE = Path(__file__).parent


def demonstration(index: int) -> dict:
    """Return a chat in which the assistant calls either of an environment's tools, and repeats the result."""
    environment = Office() if index % 2 else Lights()
    task = environment.reset(seed=-1 - index)
    names = list(QUESTIONS if index % 2 else COMPLAINTS)
    name = random.Random(f"tool {index}").choice(names)
    if isinstance(environment, Office):
        arguments, result = {"person": environment.person}, DIRECTORY[environment.person][name]
    else:
        arguments, result = {"room": environment.room}, "Done"
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [
        {"role": "user", "content": task},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": result},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": name}} for name in names]}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", warm_steps: int = 20, steps: int = 20) -> None:
    warm_start = isograd.sft(
        model=model,
        data=[demonstration(index) for index in range(8 * warm_steps)],
        chat_template=HERE / "chat_template.jinja",
        batch_size=8,
        lr=1e-4,
        lr_decay="linear",
    )
    result = isograd.grpo(
        model=warm_start.folder,
        env={"office": Office, "lights": Lights},
        mcp="office=" + shlex.join([sys.executable, str(HERE / "directory_server.py")]),
        reward=right_answer,
        steps=steps,
        batch_size=8,
        group_size=4,
        max_turns=2,
        max_new_tokens=32,
        lr=1e-5,
        eval_split=64,
    )
    for name in ("office", "lights"):
        before, after = (
            result.metrics[0][f"initial_eval_by/{name}/reward"],
            result.metrics[-1][f"eval_by/{name}/reward"],
        )
        print(f"Held-out reward of {name}: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
