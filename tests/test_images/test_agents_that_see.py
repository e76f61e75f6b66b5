"""Images from tools, environments, agents and clients."""

import base64
import json
import shutil
from pathlib import Path

import anthropic
import openai
import pytest
import tasks
import torch
from PIL import Image
from seeing import FAMILIES, PROMPTS, ask, say
from serving import Server

import isograd
from isograd.data.records.formats import Formats
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.open_model import open_model
from isograd.rollout.players.environments import _as_pieces
from isograd.runtime.user_code import UserFunction
from isograd.sampling.vllm.prompts import ImagePrompt

QUESTION = "What is it?"
RL = {"group_size": 2, "steps": 1, "optimizer": "sgd", "lr": 1, "max_grad_norm": 0, "output": "run"}


def data_url(name):
    return f"data:image/png;base64,{base64.b64encode(Path(name).read_bytes()).decode()}"


class Screen:
    def reset(self):
        return [Image.open("a.png"), QUESTION]

    def look(self):
        """Take a screenshot."""
        return ["Here: ", Image.open("c.png")]


@pytest.mark.parametrize("seer", ["qwen3_vl", "gemma3"], indirect=True)
@pytest.mark.parametrize("shows_them_in_results", [True, False])
def test_an_episode_with_screenshots_has_stocks_gradient(cli, seer, monkeypatch, shows_them_in_results):
    replies = [tasks.call("look"), "A cat.", "A very tall dog."]
    tasks.script(monkeypatch, lambda prompt, member: replies[1 + member] if "Here" in prompt else replies[0])
    template = seer.processor.tokenizer.chat_template
    if not shows_them_in_results:
        template = template.replace("in m.content %}", "in m.content if part.type == 'text' or m.role != 'tool' %}")

    def reward(prompts, completions, **_):
        assert prompts[0][0]["content"][0]["image"].size == (40, 24)
        assert completions[0][1]["content"][1]["image"].size == (16, 48)
        return [len(messages[-1]["content"]) for messages in completions]

    options = {"chat_template": cli.write("t.jinja", template), "train_tower": "all", "batch_size": 1}
    options["dtype"] = "float64"  # the gradients of the two episodes nearly cancel
    isograd.grpo(model=seer.folder, env=Screen, reward=reward, aggregation="token_mean", **RL, **options)

    model, episodes = seer.model().double(), cli.episodes()
    first = [{"role": "tools", "content": "look "}, ask(None, QUESTION)]
    result = (
        [ask("Here: ", None) | {"role": "tool"}]
        if shows_them_in_results
        else [ask("Here: ") | {"role": "tool"}, ask(None)]
    )
    for row, last in zip(episodes, replies[1:], strict=True):
        logprobs = seer.logprobs(model, first, ["a.png"], row["calls"][0]["completion_ids"], is_sampled=True).sum()
        second = [*first, say(replies[0]), *result], ["a.png", "c.png"], row["calls"][1]["completion_ids"]
        logprobs = logprobs + seer.logprobs(model, *second, is_sampled=True).sum()
        (-row["advantage"] * logprobs / sum(len(other["completion_ids"]) for other in episodes)).backward()
        assert row["completion"] == last
    assert max(seer.step_error(model, "run/model")) < 1e-5
    shown = Path("run", episodes[0]["messages"][1]["content"][1]["image"])
    assert Image.open(shown).tobytes() == Image.open("c.png").tobytes()
    assert len(list(shown.parent.iterdir())) == 2


def test_an_agent_that_swaps_its_screenshot_starts_a_branch_and_never_samples_a_placeholder(cli, seer):
    model = seer.model()
    model.lm_head.weight.data[seer.media_ids] = 0
    model.lm_head.weight.data[seer.media_ids, 0] = torch.tensor([100.0, -100.0])  # one of them would nearly always win
    for part in (model, seer.processor.tokenizer, seer.processor.image_processor):
        part.save_pretrained("eager")

    def agent(record, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)

        def reply(name, *later):
            parts = [{"type": "image_url", "image_url": {"url": data_url(name)}}, {"type": "text", "text": QUESTION}]
            messages = [{"role": "user", "content": parts}, *later]
            return client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""

        said = reply("a.png")
        return sum(map(ord, reply("b.png", say(said), {"role": "user", "content": "<|image_pad|>?"})))

    options = {"max_new_tokens": 4, "track_mismatch": True, "train_on_truncated": True}
    result = isograd.grpo(model="eager", agent=agent, data=[{"task": 1}], **RL, **options)
    assert result.metrics[0]["mismatch_k3"] < 1e-9 and not result.metrics[0].get("failed_frac")
    for row in cli.episodes():
        keys = [{token for token in call["prompt_ids"] if token < 0} for call in row["calls"]]
        assert len(keys[0]) == len(keys[1]) == 1 and keys[0] != keys[1] and len(row["images"]) == 2
        assert not set(seer.media_ids) & {*row["completion_ids"], *row["calls"][1]["prompt_ids"]}


@pytest.mark.parametrize("seer", FAMILIES, indirect=True)
def test_a_tool_gives_an_image_in_any_form_and_never_as_text(cli, seer):
    tool, url = UserFunction.of(print, "look"), data_url("a.png")
    parts = [
        {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "path": "a.png"},
    ]
    for part in parts:
        text, image = _as_pieces(tool, [{"type": "text", "text": "Here"}, part])
        assert (text, image.content()) == ("Here", Path("a.png").read_bytes())
    assert _as_pieces(tool, {"type": "image", "count": 3}) == ("{'type': 'image', 'count': 3}",)
    with pytest.raises(isograd.InputError, match=r"look.*an image inside another value"):
        _as_pieces(tool, {"screenshot": Image.open("a.png")})


def test_later_images_get_the_template_of_the_processor(cli, seer):
    folder = Path(shutil.copytree(seer.folder, "model"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": seer.processor.tokenizer.chat_template}))
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = "{% for m in messages %}{{ m.role + m.content }}<|end|>{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    encoder = Encoder(open_model("model"))
    assert not encoder.template.shows_images
    encoder.allow_images()
    assert encoder.template.shows_images


def test_vllm_gets_the_prompt_as_the_template_wrote_it(seer):
    encoder = Encoder(open_model(str(seer.folder)))
    for turns, images, _ in PROMPTS[:5]:
        prompt = encoder.prompt(Formats("prompt").recognise({"prompt": turns, "images": images}, Path()))
        sent = ImagePrompt(prompt.ids, prompt.images, encoder.template.image_processor)
        written = seer.processor.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert sent.request()["token_ids"] == written
        sent.check([{"prompt_token_ids": seer.inputs(turns, images)["input_ids"][0].tolist()}])
        with pytest.raises(isograd.InputError, match="other tokens of an image"):
            sent.check([{"prompt_token_ids": written}])


@pytest.mark.slow
def test_the_server_reads_images_in_all_three_protocols(cli, seer):
    inputs = seer.inputs([ask(None, QUESTION)], ["a.png"])
    ids = seer.model().generate(**inputs, max_new_tokens=5, do_sample=False, suppress_tokens=seer.media_ids)[0, -5:]
    url = data_url("a.png")
    with Server(seer.folder, cli.path / "state") as server:
        client, shared = openai.OpenAI(base_url=f"{server.url}/v1", api_key="tml-test"), {"model": str(seer.folder)}
        shared["extra_body"] = {"temperature": 0, "return_token_ids": True}

        def chat(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
            return client.chat.completions.create(messages=[{"role": "user", "content": parts}], max_tokens=5, **shared)

        assert chat(url).choices[0].token_ids == ids.tolist()
        assert chat(url).prompt_token_ids == inputs["input_ids"][0].tolist()
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
        response = client.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=5, **shared)
        assert response.token_ids == ids.tolist()
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        messages = [
            {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]}
        ]
        claude = anthropic.Anthropic(base_url=server.url, api_key="tml-test")
        assert claude.messages.create(messages=messages, max_tokens=5, **shared).token_ids == ids.tolist()
        for wrong, words in {str(cli.path / "a.png"): "data URL", f"{server.url}/a.png": "nothing is fetched"}.items():
            with pytest.raises(openai.BadRequestError, match=words):
                chat(wrong)
