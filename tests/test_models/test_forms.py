"""A model comes back in the form in which it was published, and what was stored of a wrapper still resumes."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import isograd
from checks.zoo.checks import assert_lossless, load_adapter, logprobs
from isograd.loading.pretrained import Pretrained
from isograd.loading.teacher_vocabulary import with_vocabulary_of
from isograd.models.length_limit import length_limit

STORED = Path(__file__).parents[1] / "data/stored-wrappers"
IDS = [3, 4, 5, 6, 7]


@pytest.fixture
def stored(cli):
    """Runs and server checkpoints of format 1, and the losses with which their writer went on."""
    shutil.copytree(STORED, cli.path, dirs_exist_ok=True)
    for file in [*cli.path.rglob("*.yaml"), *cli.path.rglob("*.json")]:
        file.write_text(file.read_text().replace("HERE", str(cli.path)))
    return json.loads((STORED / "expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", ["qwen3_5_moe-run-1", "qwen3_5_moe-lora-run-1", "gemma3-run-1", "gemma3-lora-run-1", "mixtral-lora-run-1"]
)
def test_a_stored_run_continues_as_it_would_have(cli, stored, run):
    cli.model = cli.path / run.partition("-")[0]
    cli.run("sft --resume --steps 3 --save-every 1", run)
    rows = cli.run("sft --resume --steps 4", run)  # from a checkpoint of today's format
    assert [row["loss"] for row in rows] == pytest.approx(stored[run], rel=1e-4)
    if "lora" in run:
        auto = AutoModelForCausalLM if "mixtral" in run else AutoModelForImageTextToText
        load_adapter(auto.from_pretrained(cli.model), cli.path / run / "model")
    else:
        assert_lossless(cli.model, cli.path / run / "model")


def test_a_finished_adapter_of_the_text_only_class_merges_into_the_wrapper(cli, stored):
    cli.model, run = cli.path / "qwen3_5_moe", cli.path / "qwen3_5_moe-lora-run-1"
    shutil.rmtree(run / "checkpoints")
    text_only = load_adapter(AutoModelForCausalLM.from_pretrained(cli.model), run / "model")
    cli.run("sft --resume --merge-lora", run.name)
    assert_lossless(cli.model, run / "merged")
    merged = AutoModelForImageTextToText.from_pretrained(run / "merged")
    torch.testing.assert_close(logprobs(merged, IDS, 1), logprobs(text_only, IDS, 1))


@pytest.mark.slow
def test_the_server_resumes_exports_and_adapts_a_wrapped_mixture(cli, stored):
    import tinker
    from serving import Raw, Server, step

    inputs = {"target_tokens": IDS[1:], "weights": [1.0] * 4}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints(IDS[:-1]), loss_fn_inputs=inputs)]
    adam = {"learning_rate": 0.02, "eps": 1e-8, "beta1": 0.9, "beta2": 0.9}
    source = cli.path / "qwen3_5_moe"
    (source / "preprocessor_config.json").write_text("{}")

    def check_export(client, is_adapter):
        path = client.save_weights_external("out").result().path
        folder = server.file(path).with_suffix(".files")
        if is_adapter:
            model = load_adapter(AutoModelForImageTextToText.from_pretrained(source), folder)
        else:
            assert_lossless(source, folder)
            model = AutoModelForImageTextToText.from_pretrained(folder)
        served = client.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
        assert served == pytest.approx(logprobs(model, IDS, 1).tolist(), abs=1e-4)

    with Server("qwen3_5_moe", cli.path / "state-1") as server:
        new = server.client(rank=2)
        step(new, [data], **adam)
        assert sum("experts" in name and "lora_B" in name and x.any() for name, x in server.weights(new).items()) == 2

        other = Raw(server)  # on another set of the experts' weights
        assert "no layer named 'w9'" in other.create(lora_config={"rank": 2, "target_modules": ["w9"]})["error"]
        assert "error" not in other.create(lora_config={"rank": 2, "target_modules": ["gate_up_proj"]})
        assert other.take_step() == 1
        check_export(new, is_adapter=True)

        for rank in (0, 2):
            path = f"tinker://client/weights/rank{rank}"
            client = server.service().create_training_client_from_state_with_optimizer(path).result()
            losses = [step(client, [data], **adam)[1]["loss"] for _ in range(2)]
            assert losses == pytest.approx(stored[f"rank{rank}"], rel=1e-4)
            check_export(client, is_adapter=rank > 0)


def test_a_loaded_wrapper_keeps_its_towers_out_of_the_optimiser(cli, stored):
    model = AutoModelForImageTextToText.from_pretrained("gemma3")
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    isograd.sft(model=model, data="data.jsonl", output="run", steps=1, batch_size=4, weight_decay=0.5, save_every=1)
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "language_model" in name}
    assert b"vision" not in Path("run/checkpoints/step-1/.metadata").read_bytes()
    assert_lossless(Path("gemma3"), Path("run/model"))


def test_the_text_model_of_a_wrapper_is_known_to_be_stored(cli, stored):
    model = AutoModelForCausalLM.from_pretrained("qwen3_5_moe")
    for output, is_changed in [("same", False), ("changed", True)]:
        model.model.norm.weight.data += is_changed
        isograd.sft(model=model, data="data.jsonl", output=output, steps=1, batch_size=4, lora_rank=2)
        assert Path(output, "model/base").exists() == is_changed


def test_the_text_model_of_an_export_loads_in_the_trained_dtype(cli, stored):
    AutoModelForImageTextToText.from_pretrained("qwen3_5_moe", dtype=torch.bfloat16).save_pretrained("half")
    isograd.sft(model="half", data="data.jsonl", output="run", steps=1, batch_size=4)
    assert AutoModelForCausalLM.from_pretrained("run/model").dtype == torch.float32


def test_side_files_come_along_unless_they_are_out_of_date(cli):
    cli.model = tiny.save(cli.path / "base")
    for name in ("LICENSE", "chat_template.json", "pytorch_model.bin", "consolidated.safetensors", ".env", "README.md"):
        (cli.model / name).write_text("{}")
    cli.write("d.jsonl", [{"input_ids": IDS}])
    cli.write("other.jinja", tiny.CHATML + "!")
    for output, flags, more in [("same", "", {"chat_template.json"}), ("other", "--chat-template other.jinja", set())]:
        cli.run(f"sft --data d.jsonl {flags}", output)
        names = {file.name for file in (cli.path / output / "model").iterdir()}
        assert (
            names - {file.name for file in tiny.save(cli.path / "plain").iterdir()}
            == {"LICENSE", "isograd.json", "README.md"} | more
        )
        assert "Stage 1" in (cli.path / output / "model/README.md").read_text()


def test_an_unloaded_layer_is_carried_over_but_no_stale_copy_of_a_trained_weight(cli):
    cli.model = tiny.save(cli.path / "base", "mixtral", tie_word_embeddings=True)
    weights = {name: x.clone() for name, x in load_file(cli.model / "model.safetensors").items()}
    extra = {name.replace("layers.0.", "layers.2."): x.bfloat16() for name, x in weights.items() if "layers.0." in name}
    tied = {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}
    save_file(weights | extra | tied, cli.model / "model.safetensors", {"format": "pt"})
    cli.write("d.jsonl", [{"input_ids": IDS}])
    cli.run("sft --data d.jsonl")
    exported = load_file("run/model/model.safetensors")
    assert exported.keys() == weights.keys() | extra.keys()
    assert all(exported[name].dtype == x.dtype and torch.equal(exported[name], x) for name, x in extra.items())


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("stated", "rope", "limit"),
    [
        (20, YARN, 64),
        (64, YARN, 64),
        (20, {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, 40),
        (20, {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}, 20),  # beyond it, the cut would matter
    ],
)
def test_the_length_limit_of_scaled_positions(stated, rope, limit):
    config = AutoConfig.for_model("llama", max_position_embeddings=stated, rope_parameters=dict(rope))
    assert length_limit(config) == limit


def test_yarn_trains_beyond_the_stated_length(cli):
    cli.model = tiny.save(cli.path / "base", max_position_embeddings=16, rope_parameters=dict(YARN))
    ids = list(range(10, 70))
    cli.write("d.jsonl", [{"input_ids": ids}])
    (row,) = cli.run("sft --data d.jsonl --max-length 64")
    stock = -logprobs(AutoModelForCausalLM.from_pretrained(cli.model), ids, 1).mean()
    assert row["tokens"] == 59 and row["loss"] == pytest.approx(stock.item(), rel=1e-5)
    assert "limit of 64" in cli.error("sft --data d.jsonl --max-length 65")


@pytest.mark.parametrize("teacher_rows", [104, 128])
def test_a_teacher_that_is_padded_to_another_size(cli, teacher_rows):
    cli.model = tiny.save(cli.path / "student", vocab_size=112)
    tiny.save(cli.path / "teacher", vocab_size=teacher_rows, seed=1)
    cli.write("p.jsonl", [{"input_ids": [5, 110]}])
    for objective in ("distill_full", "distill_sampled"):
        line = f"distill --data p.jsonl --teacher teacher --max-new-tokens 4 --steps 1 --objective {objective}"
        assert 0 < cli.run(line, objective)[0]["grad_norm"] < 1e3

    fitted = with_vocabulary_of(Pretrained("student"), Pretrained("teacher")).weights()
    ours, stock = (x(torch.tensor([IDS])).logits[0] for x in (fitted, AutoModelForCausalLM.from_pretrained("teacher")))
    padding = stock.mean(1, keepdim=True).expand(-1, 8)
    torch.testing.assert_close(ours, torch.cat([stock, padding], 1)[:, :112])
