"""Records with images, as each tool holds them, and what happens to faulty ones."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import transformers
from PIL import Image as Pillow
from pyarrow import parquet
from runs import saved
from seeing import SGD, ask, say, weights_in

import isograd
from isograd.images.image import Image

QUESTION, REPLY = "What is it?", "A cat."
USER = {"role": "user", "content": f"<image>{QUESTION}"}


def encoded(name):
    return base64.b64encode(Path(name).read_bytes()).decode()


def with_part(part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}, say(REPLY)]}


def test_every_form_of_a_record_gives_the_same_loss(cli, seer):
    content, url = Path("a.png").read_bytes(), f"data:image/png;base64,{encoded('a.png')}"
    turns = [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": REPLY}]
    records = [
        {"messages": [ask(None, QUESTION), say(REPLY)], "images": ["a.png"]},
        {"messages": [{"role": "user", "content": QUESTION}, say(REPLY)], "image": Pillow.open("a.png")},
        {"prompt": [USER], "completion": [say(REPLY)], "images": [{"bytes": content, "path": "gone.png"}]},
        {"conversations": turns, "image": str(cli.path / "a.png")},
        {"prompt": QUESTION, "completion": REPLY, "images": [content]},
        {"question": QUESTION, "answer": REPLY, "images": '["a.png"]'},
        {"question": QUESTION, "answer": REPLY, "image": Path("a.png")},
        {"question": QUESTION, "answer": REPLY, "images": [shutil.copy("a.png", "no-extension")]},
        {"question": QUESTION, "answer": REPLY, "image": {"bytes": encoded("a.png")}},
        with_part({"type": "image", "image": "a.png", "text": None}),
        with_part({"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        with_part({"type": "input_image", "image_url": url}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded("a.png")}}),
    ]
    right = -seer.logprobs(seer.model(), [ask(None, QUESTION)], ["a.png"], REPLY).mean().item()
    isograd.eval(model=seer.folder, data=records, output="rows.jsonl")
    assert [row["loss"] for row in cli.rows("rows.jsonl")] == pytest.approx([right] * len(records), rel=1e-5)

    parts = [ask(None, QUESTION), {"role": "assistant", "content": [{"type": "text", "text": REPLY}]}]
    parquet.write_table(pyarrow.Table.from_pylist([{"messages": parts, "image": {"bytes": content}}]), "hub.parquet")
    Path("deep").mkdir()
    cli.write("deep/beside.jsonl", [records[0] | {"images": ["..\\a.png"]}])
    cli.write("deep/rooted.csv", f"question,answer,picture\n{QUESTION},{REPLY},a.png\n")
    rooted = {"data": "deep/rooted.csv", "image_root": ".", "columns": {"images": "picture"}}
    for options in ({"data": "hub.parquet"}, {"data": "deep/beside.jsonl"}, rooted):
        assert isograd.eval(model=seer.folder, **options)["loss"] == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"images": ["gone.png"]}, "gone.png is missing"),
        ({"images": ["cut.png"]}, "cut.png is broken"),
        ({"images": ["d.jsonl"]}, "is broken, or in none of the formats"),
        ({"images": ["huge.png"]}, "more than the limit of 67,108,864 pixels"),
        ({"images": ["https://example.com/a.png"]}, "is a web address, and nothing is fetched"),
        ({"images": ["a.png", "b.png"]}, "its images, 2, is not that of the places for one in its messages, 1"),
        ({"images": []}, "its images, 0, is not that of the places"),
        ({"images": None}, "add --ignore-keys images"),
        ({"messages": [ask(None, "?"), ask(None) | {"role": "assistant"}]}, "an assistant's turn cannot hold an image"),
        ({"messages": [ask(None, "<|image_pad|>"), say("No")]}, "which stands for an image, but no image is there"),
        ({"messages": [ask("<|image_pad|>"), say("No")], "images": None}, "but no image is there"),
        ({"videos": ["a.mp4"]}, "Video and sound are not supported"),
    ],
)
def test_a_faulty_record_is_named(cli, seer, change, words):
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:900])
    Pillow.new("1", (9000, 9000)).save("huge.png")
    sound = {"messages": [USER, say(REPLY)], "images": ["a.png"]}
    error = cli.error(f"sft --data {cli.write('d.jsonl', [sound, sound | change])}")
    assert "d.jsonl, line 2" in error and words in error


def test_what_cannot_see_is_refused_before_any_work(cli, seer, model_dir):
    data = cli.write("d.jsonl", [{"question": QUESTION, "answer": REPLY, "image": "a.png"}])
    text = cli.write("text.jsonl", [{"question": QUESTION, "answer": REPLY}])
    cli.write("t.jinja", "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    rl = f"grpo --data {data} --reward exact_match"
    for line, words in {
        f"sft --data {data} --model {model_dir}": "Images need a model that reads them",
        f"sft --data {data} --chat-template t.jinja": "the chat template leaves out images",
        f"sft --data {text} --train-tower all": "train_tower needs images",
        f"sft --data {data} --image-options max_pixel=9": "Did you mean 'max_pixels'",
        f"sft --data {data} --image-options max_pixels=abc": "--image-options",
        f"{rl} --sampler-url http://127.0.0.1:1 --lora-rank 2 --train-tower all": "vLLM cannot sample from an adapter",
    }.items():
        assert words in cli.error(line)


def test_a_broken_pil_image_names_its_record(cli, seer):
    broken = Pillow.open(io.BytesIO(Path("a.png").read_bytes()[:900]))
    with pytest.raises(isograd.InputError, match=r"record 0.*an image is broken"):
        isograd.eval(model=seer.folder, data=[{"question": QUESTION, "answer": REPLY, "image": broken}])


def test_no_run_reuses_what_an_earlier_one_found_about_a_late_image(cli, seer, as_large_data):
    as_large_data()
    record = {"question": QUESTION, "answer": REPLY}
    options = {"model": seer.folder, "data": cli.write("d.jsonl", [*[record] * 40, record | {"image": "late.png"}])}
    with pytest.raises(isograd.InputError, match="is missing"):
        isograd.eval(**options)
    options["data"] = [options["data"], cli.write("other.jsonl", [record])]
    losses = []
    for name in ("a.png", "c.png"):
        shutil.copy(name, "late.png")
        losses.append(isograd.eval(**options)["loss"])
    assert losses[0] != losses[1] and isograd.eval(model=seer.folder, data="d.jsonl")["loss"]


def test_rotation_transparency_and_16_bits():
    def decoded(image, kind="PNG", **options):
        image.save(content := io.BytesIO(), kind, **options)
        return Image.of(content.getvalue()).decoded()

    turned = Pillow.Exif()
    turned[0x0112] = 6
    assert decoded(Pillow.new("RGB", (8, 2)), "JPEG", exif=turned).size == (2, 8)
    assert decoded(Pillow.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert decoded(Pillow.fromarray(np.array([[257 * 100]], np.uint16))).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("seer", ["idefics3"], indirect=True)
def test_a_cut_never_falls_inside_an_image(cli, seer):
    first = [ask(None, QUESTION), say(REPLY)]
    long = cli.write("long.jsonl", [{"messages": [*first, ask(None), say("More.")], "images": ["a.png", "c.png"]}])
    short = cli.write("short.jsonl", [{"messages": first, "images": ["a.png"]}])
    cli.run(f"sft --data {short} {SGD}", "short")
    length = seer.inputs(first, ["a.png"])["input_ids"].shape[1]
    for limit in (length + 1, length + 6):  # within the first tile of the second image, and between two tiles
        cli.run(f"sft --data {long} {SGD} --max-length {limit} --overwrite")
        assert "loses 6 scored tokens and 1 images" in cli.stderr
        assert saved(cli, "run").allclose(saved(cli, "short"), atol=1e-6)
    assert cli.call(f"inspect --data {short}") == 0 and "[4 tokens of an image]" in cli.stdout


def test_an_image_is_part_of_a_prompt_and_of_the_data(cli, seer, as_large_data):
    as_large_data()
    records = [{"question": QUESTION, "answer": REPLY, "image": f"{name}.png"} for name in "abc"]
    line = f"sft --data {cli.write('d.jsonl', records)} --eval-split 1 --save-every 1"
    cli.run(f"{line} --steps 1")
    shutil.copy("c.png", "a.png")
    assert "the contents of --data differ" in cli.error(f"{line} --steps 2 --resume --output run")
    assert cli.run(f"{line} --steps 1", "again") != cli.rows("run/metrics.jsonl")


@pytest.mark.parametrize("seer", ["idefics3"], indirect=True)
@pytest.mark.parametrize("more", ["", "--lora-rank 2"])
def test_an_export_keeps_the_image_options(cli, seer, more):
    data = cli.write("d.jsonl", [{"question": QUESTION, "answer": REPLY, "image": "a.png"}])
    line = f"sft --data {data} --eval-data {data} --steps 1 --image-options do_image_splitting=false {more}"
    loss = cli.run(line)[-1]["eval_loss"]
    assert cli.run("sft --config run/config.yaml", "again")[-1]["eval_loss"] == loss
    assert cli.call("export --model run --output whole") == 0, cli.stderr
    assert transformers.AutoProcessor.from_pretrained("whole").image_processor.do_image_splitting is False
    for model in ("run", "whole"):
        assert isograd.eval(model=model, data=data)["loss"] == pytest.approx(loss, rel=1e-5)
    assert isograd.eval(model="run", data=data, image_options={"do_image_splitting": True})["loss"] != pytest.approx(
        loss
    )


def test_the_template_of_the_processor_is_taken(cli, seer):
    folder = Path(shutil.copytree(seer.folder, "model"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": seer.processor.tokenizer.chat_template}))
    (folder / "chat_template.jinja").unlink()
    data = [{"question": QUESTION, "answer": REPLY, "image": "a.png"}]
    assert isograd.eval(model=folder, data=data) == isograd.eval(model=seer.folder, data=data)


def test_the_other_methods(cli, seer, seer_of):
    prompts = [{"question": QUESTION, "answer": "A", "image": f"{name}.png"} for name in "ac"]
    cli.write("prompts.jsonl", prompts)
    cli.write("labels.jsonl", [record | {"label": bool(n)} for n, record in enumerate(prompts)])
    cli.write("pairs.jsonl", [{"prompt": QUESTION, "chosen": "Yes", "rejected": "No", "image": "a.png"}])
    sampled = "--data prompts.jsonl --max-new-tokens 4 --train-on-truncated"
    lines = {
        "kto": "kto --data labels.jsonl --log-tokens",
        "reward": "reward --data pairs.jsonl",
        "ppo": f"ppo {sampled} --reward reward --top-k 5",
        "distill": f"distill {sampled} --teacher kto --objective distill_full",
    }
    for name, line in lines.items():
        rows = [cli.run(f"{line} --steps 2 --lr 0.01 --micro-batch-tokens {x} --overwrite", name) for x in (20, 999)]
        assert (
            rows[0][-1]["grad_norm"] == pytest.approx(rows[1][-1]["grad_norm"], rel=1e-3) and rows[0][-1]["grad_norm"]
        )
    assert "their image processors differ" in cli.error(f"dpo --data pairs.jsonl --reference {other_size(seer)}")


def other_size(seer):
    folder = Path(shutil.copytree(seer.folder, "other"))
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    settings["size"]["longest_edge"] = 256
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def test_a_round_with_images_resumes_to_the_same_bits(cli, seer):
    cli.write(
        "r.py",
        "def r(prompts, image, completion_ids, **_):\n    return [image[0].width % sum(x) for x in completion_ids]",
    )
    data = cli.write("d.jsonl", [{"question": QUESTION, "image": f"{name}.png"} for name in "ac"])
    line = f"grpo --data {data} --reward r.py:r --max-new-tokens 2 --batch-size 1 --steps-per-rollout 2"
    line += " --bitwise --steps 2 --train-tower projector --train-on-truncated --save-every 1 --keep-checkpoints 2"
    cli.run(line)
    whole = weights_in("run/model")
    shutil.rmtree(max(Path("run/checkpoints").iterdir()))
    shutil.rmtree("run/model")
    cli.run(f"{line} --resume")
    assert all(weight.equal(whole[name]) for name, weight in weights_in("run/model").items())
    Path("run/sample-images/mine.png").write_text("")
    cli.run(f"sft --data {cli.write('t.jsonl', [{'text': 'Hello'}])} --overwrite")
    assert [file.name for file in Path("run/sample-images").iterdir()] == ["mine.png"]


def test_chat(seer):
    reply = isograd.chat(model=seer.folder, max_new_tokens=6, temperature=0).say(QUESTION, images="a.png")
    inputs = seer.inputs([ask(None, QUESTION)], ["a.png"])
    ids = seer.model().generate(**inputs, max_new_tokens=6, do_sample=False, suppress_tokens=seer.media_ids)[0, -6:]
    assert reply == seer.processor.tokenizer.decode(ids, skip_special_tokens=True)
