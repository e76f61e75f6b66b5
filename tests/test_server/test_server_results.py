"""The server holds the model that was trained, and what it exports and saves is tied to that model."""

import shutil

import formulas
import openai
import pytest
import tiny
from bitsandbytes import functional
from peft import PeftModel
from pytest import approx
from serving import Raw, Server
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from isograd import Example, InputError
from isograd.config.options.serve import ServeConfig
from isograd.core.ranks import Ranks
from isograd.engine.build import Loader
from isograd.loading.open_model import open_model
from isograd.server.backend.shared_model import SharedModel
from isograd.server.backend.training import TrainingBackend
from isograd.server.requests import CreateModel, LoadWeights, Save
from isograd.server.store import Store

HI = [{"role": "user", "content": "Hi"}]
PROMPT = tiny.tokenizer().encode("<|start|>user\nHi<|end|>\n<|start|>assistant\nOK:")
TEMPLATE = tiny.CHATML.replace("assistant\n", "assistant\n{{ lead }}").replace(
    "{{ m.content }}", "{{ lead if m.role == 'assistant' }}{{ m.content }}"
)


def reply(server, model=None):
    """A reply to `HI`, which must follow `PROMPT`, and the log-probabilities that the server gives it."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="tml-test", max_retries=0)
    options = {"max_tokens": 6, "seed": 0, "logprobs": True, "extra_body": {"return_token_ids": True}}
    response = client.chat.completions.create(model=model or server.model, messages=HI, **options)
    assert response.prompt_token_ids == PROMPT
    [choice] = response.choices
    return Example.from_completion(PROMPT, choice.token_ids), [entry.logprob for entry in choice.logprobs.content]


def test_a_result_is_served_with_its_quantisation_and_its_templates_options(cli):
    cli.write("lead.jinja", TEMPLATE)
    cli.write("chats.jsonl", [{"messages": [*HI, {"role": "assistant", "content": "Hello"}]}])
    flags = "--lora-rank 2 --quantize nf4 --chat-template lead.jinja --template-options lead=OK:"
    cli.run(f"sft --data chats.jsonl --steps 1 --lr 0.05 {flags}")
    moved = shutil.copytree(cli.path / "run/model", cli.path / "moved")
    with Server(moved, cli.path / "state") as server:
        example, logprobs = reply(server)

    base = tiny.model()
    for layer in base.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = functional.dequantize_4bit(*functional.quantize_4bit(layer.weight, quant_type="nf4"))
    assert logprobs == approx(formulas.logprobs(PeftModel.from_pretrained(base, moved), example).tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")  # of the adapter on the head
@pytest.mark.slow
def test_an_export_answers_in_stock_libraries_as_its_checkpoint_did_in_the_server(model_dir, tmp_path):
    (tmp_path / "lead.jinja").write_text(TEMPLATE)
    flags = f"--chat-template {tmp_path}/lead.jinja --template-options lead=OK:"
    with Server(model_dir, tmp_path / "state", flags) as server:
        for rank in (2, 0):
            client = Raw(server, f"rank{rank}")
            client.create(lora_config={"rank": rank})
            client.backward(None)
            client.optim_step(None, learning_rate=0.05)
            example, logprobs = reply(server, client.result("save_weights_for_sampler", path="a")["path"])
            export = server.file(client.result("save_weights_external", path="out")["path"]).with_suffix(".files")

            model = (
                PeftModel.from_pretrained(tiny.model(), export)
                if rank
                else AutoModelForCausalLM.from_pretrained(export)
            )
            assert logprobs == approx(formulas.logprobs(model, example).tolist(), abs=1e-4)
            reopened = open_model(str(export)).merged().weights()  # as serve and the next stage do
            assert logprobs == approx(formulas.logprobs(reopened, example).tolist(), abs=1e-4)
            assert logprobs != approx(formulas.logprobs(tiny.model(), example).tolist(), abs=1e-2)
            tokenizer = AutoTokenizer.from_pretrained(export)
            assert tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"] == PROMPT
            assert ServeConfig(model=str(export)).template_options == {"lead": "OK:"}


def test_an_adapter_is_refused_once_the_weights_of_its_base_have_changed(cli):
    config, store = ServeConfig(model="base"), Store("state")

    def start(seed):
        shutil.rmtree("base", ignore_errors=True)
        tiny.save("base", seed=seed)
        backend = TrainingBackend(config, store, SharedModel(config, Loader(config, Ranks())))
        backend.create(CreateModel(base_model="base", lora_config={"rank": 2}), seed=0)
        return backend

    first = start(seed=0)
    load = LoadWeights(path=first.save("weights", Save(model_id="default", path="a")).path())
    start(seed=0).load(load)
    with pytest.raises(InputError, match="base is not the model that this checkpoint's adapter was trained on"):
        start(seed=1).load(load)
    first.save("external_weights", Save(model_id="default", path="out"))  # after its base's files have changed
    export = "state/checkpoints/default/external_weights/out.files"
    assert "is not the model that the adapter" in cli.error(f"export --model {export}")
