"""A base model that is taught one chat gives that reply and stops, in transformers and in isograd's own samplers."""

import pytest
import tiny
from chats import turns
from template_counts import bundled_templates, tokenizer_for
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

QUESTION, ANSWER = "Name a fruit.", "Pear is one."
SFT = "sft --data d.jsonl --batch-size 1 --lr 2e-2"


def base_model(cli, name):
    """It has a chat template, but names only <eos> as an end token."""
    tokenizer = tokenizer_for(bundled_templates()[name])
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    cli.model = cli.path / "base"
    tiny.model(vocab_size=len(tokenizer), num_hidden_layers=1, hidden_size=32, **ends).save_pretrained(cli.model)
    tokenizer.save_pretrained(cli.model)
    cli.write("d.jsonl", [{"messages": turns(QUESTION, ANSWER), "answer": ANSWER}])
    return tokenizer


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        pytest.param("qwen3", f"<think>\n\n</think>\n\n{ANSWER}<|im_end|>", marks=pytest.mark.slow),
        pytest.param("llama3_1", f"{ANSWER}<|eot_id|>", marks=pytest.mark.slow),
        pytest.param("gemma3", f"{ANSWER}<end_of_turn>", marks=pytest.mark.slow),
        ("glm4moe", f"\n<think></think>\n{ANSWER}<|user|>"),
        pytest.param("gptoss", f"<|channel|>final<|message|>{ANSWER}<|return|>", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if ANSWER not in value else "",
)
def test_the_export_gives_the_reply_and_stops(cli, name, reply):
    base_model(cli, name)
    cli.run(f"{SFT} --steps 60")
    cli.model = cli.path / "run/model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(cli.model), AutoTokenizer.from_pretrained(cli.model)
    prompt = tokenizer.apply_chat_template(turns(QUESTION), add_generation_prompt=True, return_tensors="pt")
    generated = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(generated) == reply

    # With the base model's own end token again, only the template says where to stop.
    GenerationConfig.from_pretrained(cli.path / "base").save_pretrained(cli.model)
    grpo = "grpo --data d.jsonl --reward exact_match --steps 1 --batch-size 1 --group-size 2 --temperature 0.05"
    cli.run(f"{grpo} --max-new-tokens 60", "rl")
    for sample in cli.rows("rl/samples.jsonl"):
        assert (sample["completion_ids"], sample["reward"]) == (generated.tolist(), 1)


@pytest.mark.slow
def test_the_server_stops_where_the_trainer_does(cli):
    from serving import Server
    from tinker import types

    tokenizer = base_model(cli, "qwen2_5")
    cli.run(f"{SFT} --steps 60")
    GenerationConfig.from_pretrained("base").save_pretrained("run/model")
    prompt = tokenizer.apply_chat_template(turns(QUESTION), add_generation_prompt=True)["input_ids"]
    with Server("run/model", "state") as server:
        client = server.service().create_sampling_client(base_model="run/model").result()
        settings = types.SamplingParams(max_tokens=30, temperature=0)
        (sequence,) = client.sample(types.ModelInput.from_ints(prompt), 1, settings).result().sequences
    assert (tokenizer.decode(sequence.tokens), sequence.stop_reason) == (f"{ANSWER}<|im_end|>", "stop")


def test_an_adapter_and_its_merged_model_have_the_stop_tokens(cli):
    tokenizer = base_model(cli, "qwen2_5")
    cli.run(f"{SFT} --steps 1 --lora-rank 2 --merge-lora")
    for export in ("run/model", "run/merged"):
        stops = GenerationConfig.from_pretrained(export).eos_token_id
        assert tokenizer.convert_ids_to_tokens(stops) == ["<eos>", "<|im_end|>"]
