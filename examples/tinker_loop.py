"""Teach a model to add by RL, on the Tinker SDK. Start `isograd serve`, run the `export` line that it prints, then:

python examples/tinker_loop.py [STEPS]
"""

import os
import random
import sys

import tinker


def prompt_for(a, b):
    """Return the token ids of a chat that asks for a + b after one solved example."""
    chat = [
        {"role": "system", "content": "Answer with only the number."},
        {"role": "user", "content": "What is 12 + 31?"},
        {"role": "assistant", "content": "43"},
        {"role": "user", "content": f"What is {a} + {b}?"},
    ]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def reward_for(text, answer):
    """Give 1 for the exact answer, and up to 0.5 more for a number that is close to it."""
    closeness = max(0, 1 - abs(int(text) - answer) / 40) if text.isdecimal() else 0
    return float(text == str(answer)) + 0.5 * closeness


# Without this variable the SDK would talk to Tinker's hosted service.
service = tinker.ServiceClient(base_url=os.environ["TINKER_BASE_URL"])
name = tinker.RestClient().get_server_capabilities().result().supported_models[0].model_name
trainer = service.create_lora_training_client(
    name, rank=16, seed=0, user_metadata={"normalization": "token_mean"}
).result()
tokenizer, chance = trainer.get_tokenizer(), random.Random(0)

for step in range(int(sys.argv[1]) if len(sys.argv) > 1 else 60):
    sampler = trainer.save_weights_and_get_sampling_client().result()
    sums = [(chance.randint(10, 49), chance.randint(10, 49)) for _ in range(4)]
    prompts, futures = [prompt_for(a, b) for a, b in sums], []
    for prompt in prompts:
        params = tinker.SamplingParams(max_tokens=8, seed=chance.getrandbits(31))
        futures.append(sampler.sample(tinker.ModelInput.from_ints(prompt), 8, params))

    data, exact = [], []
    for (a, b), prompt, future in zip(sums, prompts, futures, strict=True):
        samples = future.result().sequences
        texts = [tokenizer.decode(sample.tokens, skip_special_tokens=True).strip() for sample in samples]
        exact += [text == str(a + b) for text in texts]
        rewards = [reward_for(text, a + b) for text in texts]
        for sample, reward in zip(samples, rewards, strict=True):
            ids, on_prompt = prompt + sample.tokens, [0.0] * (len(prompt) - 1)
            advantage = reward - sum(rewards) / len(rewards)
            inputs = {
                "target_tokens": ids[1:],
                "logprobs": on_prompt + sample.logprobs,
                "advantages": on_prompt + [advantage] * len(sample.tokens),
            }
            data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(ids[:-1]), loss_fn_inputs=inputs))

    trainer.forward_backward(data, "importance_sampling")
    metrics = trainer.optim_step(tinker.AdamParams(learning_rate=2e-4, grad_clip_norm=1.0)).result().metrics
    print(f"step {step + 1}: {sum(exact) / len(exact):.0%} exact, grad_norm {metrics['grad_norm']:.2f}", flush=True)
