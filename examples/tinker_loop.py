"""An RL loop on the Tinker SDK that learns to add. Start `isograd serve`, run the `export` line that it prints, then:

python examples/tinker_loop.py [STEPS]
"""

import os
import random
import sys

import tinker

from isograd.demo import addition

# Without this variable the SDK would talk to Tinker's hosted service.
service = tinker.ServiceClient(base_url=os.environ["TINKER_BASE_URL"])
name = tinker.RestClient().get_server_capabilities().result().supported_models[0].model_name
trainer = service.create_lora_training_client(
    name, rank=16, seed=0, user_metadata={"normalization": "token_mean"}
).result()
tokenizer, chance = trainer.get_tokenizer(), random.Random(0)

for step in range(int(sys.argv[1]) if len(sys.argv) > 1 else 60):
    sampler = trainer.save_weights_and_get_sampling_client().result()
    sums = [addition.record(chance.randint(10, 49), chance.randint(10, 49)) for _ in range(4)]
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in sums]
    params = [tinker.SamplingParams(max_tokens=8, seed=chance.getrandbits(31)) for _ in sums]
    futures = [
        sampler.sample(tinker.ModelInput.from_ints(ids), 8, own) for ids, own in zip(prompts, params, strict=True)
    ]

    data, exact = [], []
    for row, prompt, future in zip(sums, prompts, futures, strict=True):
        samples = future.result().sequences
        texts = [tokenizer.decode(sample.tokens, skip_special_tokens=True).strip() for sample in samples]
        exact += [text == row["answer"] for text in texts]
        near = [max(0, 1 - abs(int(text) - int(row["answer"])) / 40) if text.isdecimal() else 0 for text in texts]
        rewards = [right + 0.5 * close for right, close in zip(exact[-len(texts) :], near, strict=True)]
        for sample, reward in zip(samples, rewards, strict=True):
            ids, on_prompt = prompt + sample.tokens, [0.0] * (len(prompt) - 1)
            inputs = {
                "target_tokens": ids[1:],
                "logprobs": on_prompt + sample.logprobs,
                "advantages": on_prompt + [reward - sum(rewards) / len(rewards)] * len(sample.tokens),
            }
            data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(ids[:-1]), loss_fn_inputs=inputs))

    trainer.forward_backward(data, "importance_sampling")
    metrics = trainer.optim_step(tinker.AdamParams(learning_rate=2e-4, grad_clip_norm=1.0)).result().metrics
    print(f"step {step + 1}: {sum(exact) / len(exact):.0%} exact, grad_norm {metrics['grad_norm']:.2f}", flush=True)
