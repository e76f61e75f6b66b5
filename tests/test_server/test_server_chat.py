"""The OpenAI and Anthropic routes of the server, through the real clients."""

import anthropic
import calculator
import formulas
import openai
import pytest
import tiny
import torch
from pytest import approx
from serving import Raw, Server

from isograd import Example

KEY = "tml-test"
MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPT = tiny.tokenizer().encode("<|start|>user\nHi<|end|>\n<|start|>assistant\nOK:")


@pytest.fixture(scope="module")
def server(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "chat.jinja").write_text(tiny.CHATML.replace("assistant\n", "assistant\n{{ lead }}"))
    options = f"--api-key {KEY} --alias tiny --max-body-mib 1 --max-tokens 500 "
    options += f"--chat-template {folder}/chat.jinja --template-options lead=OK:"
    with Server(model_dir, folder / "state", options) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


def openai_client(server, key=KEY):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def complete(server, model="tiny", **options):
    """The reply's ids and their log-probabilities."""
    options = {"max_tokens": 6, "seed": 0, "logprobs": True, "extra_body": {"return_token_ids": True}} | options
    response = openai_client(server).chat.completions.create(model=model, messages=MESSAGES, **options)
    assert response.prompt_token_ids == PROMPT
    [choice] = response.choices
    return choice.token_ids, [entry.logprob for entry in choice.logprobs.content]


def test_every_protocol_gives_the_models_own_reply(server):
    ids = tiny.model().generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)[0, len(PROMPT) :]
    text, asked = tiny.tokenizer().decode(ids, skip_special_tokens=True), {"model": server.model}
    client, greedy = openai_client(server), {"extra_body": {"temperature": 0}}
    chat = asked | greedy | {"messages": MESSAGES, "max_tokens": 6}
    assert client.chat.completions.create(**chat).choices[0].message.content == text
    chunks = client.chat.completions.create(**chat, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert client.responses.create(**asked | greedy, input="Hi", max_output_tokens=6).output_text == text
    assert anthropic_client(server).messages.create(**chat).content[0].text == text
    with anthropic_client(server).messages.stream(**chat) as stream:
        assert stream.get_final_text() == text

    tokens, logprobs = complete(server, temperature=0.7)
    assert logprobs == approx(formulas.logprobs(tiny.model(), Example.from_completion(PROMPT, tokens), 0.7).tolist())
    assert complete(server, temperature=0.7)[0] == tokens != complete(server, temperature=0.7, seed=1)[0]


def test_tokens_are_counted_and_models_retrieved(server):
    claude, client = anthropic_client(server), openai_client(server)
    assert claude.messages.count_tokens(model="tiny", messages=MESSAGES).input_tokens == len(PROMPT)
    assert client.responses.input_tokens.count(model="tiny", input="Hi").input_tokens == len(PROMPT)
    for models in (claude.models, client.models):
        assert models.retrieve(server.model).id == server.model
        for missing in ("other", "tinker://none/sampler_weights/none"):
            with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match=missing):
                models.retrieve(missing)


@pytest.mark.slow
def test_a_tool_is_called_and_its_result_is_read(tmp_path):
    asked = {"messages": [{"role": "user", "content": "2 + 3?"}], "max_tokens": 80}
    asked |= {"model": "tiny", "extra_body": {"temperature": 0, "return_token_ids": True}}
    with Server(calculator.save(tmp_path / "model"), tmp_path / "state", "--alias tiny") as server:
        create, tools = (
            openai_client(server).chat.completions.create,
            [{"type": "function", "function": {"name": "add"}}],
        )
        message = create(**asked, tools=tools).choices[0].message
        [call] = message.tool_calls
        history = [*asked["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "5"}]
        final = create(**asked | {"messages": history}, tools=tools)
        [block] = anthropic_client(server).messages.create(**asked, tools=[{"name": "add", "input_schema": {}}]).content
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 2, "b": 3}')
    assert (block.type, block.name, block.input) == ("tool_use", "add", {"a": 2, "b": 3})
    prompt = f"{calculator.FIRST_PROMPT}{calculator.CALL}<|end|>{calculator.AFTER_CALL}"
    assert final.prompt_token_ids == calculator.tokenizer().encode(prompt)
    assert final.choices[0].message.content in ("5", "6")


def test_saved_weights_are_served_by_their_path_as_they_are_now(server):
    trainer, seen = Raw(server, "chatty"), []
    trainer.create()
    for _ in range(2):
        trainer.backward(None)
        trainer.optim_step(None, learning_rate=0.05)
        path = trainer.result("save_weights_for_sampler", path="latest")["path"]
        tokens, logprobs = complete(server, path)
        data = [{"model_input": {"input_ids": PROMPT + tokens}, "loss_fn_inputs": {"labels": PROMPT + tokens}}]
        [trained] = trainer.result("forward", forward_input={"data": data})["loss_fn_outputs"]
        assert logprobs == approx(trained["logprobs"]["data"][-len(tokens) :], abs=1e-5)
        seen.append(logprobs)
    assert seen[0] != seen[1] != complete(server)[1]
    names = [server.model, "tiny", "tinker://chatty/sampler_weights/latest"]
    for client in (openai_client(server), anthropic_client(server)):
        assert [model.id for model in client.models.list()] == names
    assert not list((server.state / "scratch").iterdir())


@pytest.mark.parametrize(
    ("key", "changes", "status", "message"),
    [
        ("tml-wrong", {}, 401, "API key"),
        (KEY, {"model": "gpt2"}, 404, "Ask for .* or tiny"),
        (KEY, {"model": "tinker://chatty/sampler_weights/none"}, 404, "no checkpoint"),
        (KEY, {"model": "tinker://../sampler_weights/a"}, 400, "must be up to 128"),
        (KEY, {"max_tokens": 490}, 400, "--max-tokens"),
        (KEY, {"messages": [{"role": "user", "content": "a" * 600}]}, 400, "leaves no room"),
        (KEY, {"messages": [{"role": "user", "content": "a" * 10**5}]}, 400, "far more than"),
        (KEY, {"messages": [{"role": "user", "content": "a" * 2**20}]}, 413, "--max-body-mib"),
    ],
)
def test_the_servers_key_and_limits_apply(server, key, changes, status, message):
    request = {"model": "tiny", "messages": MESSAGES, "max_tokens": 3} | changes
    for create in (openai_client(server, key).chat.completions.create, anthropic_client(server, key).messages.create):
        with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match=message) as caught:
            create(**request)
        assert caught.value.status_code == status


def test_a_completion_scores_its_prompts_as_stock_transformers_does(server):
    prompts, as_ids = [PROMPT, PROMPT[:2], list(range(3, 90)) * 2], {"return_tokens_as_token_ids": True}
    asked = {"model": "tiny", "max_tokens": 2, "temperature": 0, "logprobs": 3, "echo": True, "extra_body": as_ids}
    response = openai_client(server).completions.create(prompt=prompts, **asked)
    for prompt, choice in zip(prompts, response.choices, strict=True):
        ids = tiny.model().generate(torch.tensor([prompt]), max_new_tokens=2, do_sample=False)
        right = tiny.model()(ids).logits[0, :-1].log_softmax(1)
        assert choice.text == tiny.tokenizer().decode(ids[0]) and choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == approx(right.gather(1, ids[0, 1:, None])[:, 0].tolist(), abs=1e-4)
        for top, row in zip(choice.logprobs.top_logprobs[1:], right, strict=True):
            likeliest = {f"token_id:{token}": float(row[token]) for token in row.topk(3).indices}
            assert {name: top[name] for name in likeliest} == approx(likeliest, abs=1e-4)


def test_a_completion_of_plain_text(server):
    def create(**options):
        return openai_client(server).completions.create(model="tiny", prompt="Once", temperature=0, **options)

    (whole,) = create(max_tokens=8, logprobs=0).choices
    assert "".join(whole.logprobs.tokens) == whole.text and whole.finish_reason == "length"
    (stopped,) = create(max_tokens=8, stop=whole.text[-1]).choices
    assert stopped.text == whole.text.partition(whole.text[-1])[0] and stopped.finish_reason == "stop"
    assert "".join(chunk.choices[0].text for chunk in create(max_tokens=8, stream=True)) == whole.text
    (scored,) = create(max_tokens=0, echo=True, logprobs=0).choices
    assert scored.text == "Once" and scored.logprobs.text_offset == [0, 1, 2, 3]
    with pytest.raises(openai.BadRequestError, match="suffix"):
        create(suffix="the end")
    with pytest.raises(openai.BadRequestError, match="prompt"):
        openai_client(server).completions.create(model="tiny", prompt=[[10**6]])
