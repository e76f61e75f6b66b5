"""`isograd view` in real Chromium, on real runs whose every text holds markup."""

import json
import shutil
from pathlib import Path

import calculator
import httpx
import pytest
import seeing
from browsing import chromium, viewer
from playwright.sync_api import expect
from runs import tree

import isograd
from isograd.cli import main

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=alert(1)><a href='//x'>a</a>"
TOOL = {"type": "function", "function": {"name": "add"}}


def agent(record, base_url, api_key):
    if record["data_source"] == MARKUP:
        raise RuntimeError(MARKUP)
    messages = [{"role": "user", "content": record["question"]}]
    for _ in range(2):
        body = {"model": "policy", "messages": messages, "tools": [TOOL]}
        response = httpx.post(f"{base_url}/chat/completions", json=body, headers={"x-api-key": api_key}, timeout=60)
        reply = response.json()["choices"][0]["message"]
        if not reply.get("tool_calls"):
            break
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "5"}]
    return {"reward": float(reply["content"] == "5"), MARKUP: 0.5, "why": MARKUP}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewer")
    shared = {"model": calculator.save(folder / "model"), "batch_size": 3, "steps": 3}
    thought = {"role": "assistant", "content": MARKUP, "reasoning_content": "Let me see."}
    chats = [{"messages": [{"role": "user", "content": MARKUP * n}, thought]} for n in (1, 2)] + [calculator.RECORD]
    isograd.sft(**shared, data=chats, eval_data=chats, output=folder / "runs/sft")
    pairs = [{"question": f"{n}{MARKUP}", "chosen": "Good.", "rejected": MARKUP} for n in range(3)]
    isograd.dpo(**shared, data=pairs, lr=1e-3, log_tokens=True, output=folder / "runs/dpo")
    tasks = [calculator.RECORD | {"data_source": source} for source in ("sums", "more", MARKUP)]
    rl = {"agent": agent, "group_size": 6, "max_new_tokens": 80, "temperature": 0.5, "log_tokens": True}
    isograd.grpo(**shared, **rl, data=tasks, eval_data=tasks, shuffle=False, output=folder / "runs/agent")
    return folder / "runs"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A page on which no script fails, no text becomes an element, and nothing is asked of another host."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    expect.set_options(timeout=20_000)
    for event in ("pageerror", "dialog"):
        page.on(event, faults.append)
    page.on("request", lambda asked: asked.url.startswith(("http://127.0.0.1", "file:")) or faults.append(asked))
    yield page
    assert not faults and page.locator("img, a:not([href^='#'])").count() == 0
    page.close()


def card(page, title):
    return page.locator("section.card").filter(has=page.get_by_role("heading", name=title, exact=True))


def click_point(page, title, index):
    card(page, title).locator(".scatterlayer .trace .point").nth(index).hover(force=True)
    expect(card(page, title).locator(".hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.up()


def test_from_a_curve_to_a_token_of_an_agent(page, runs):
    before, log = tree(runs), isograd.read_run(runs / "agent")
    with viewer(runs / "agent") as (address, _):
        page.goto(address)
        expect(card(page, "parts of the reward")).to_contain_text(MARKUP)
        expect(card(page, "reward by source")).to_contain_text("sums")
        click_point(page, "reward", 1)
        expect(page.get_by_role("heading", name="Step 2: 18 episodes")).to_be_visible()
        expect(page.locator(".reply").filter(has_text="failed").first).to_contain_text(MARKUP)
        expect(page.locator(".reply").filter(has_text="▼ Worst").first).to_contain_text("reward 0")
        page.locator(".reply").filter(has_text="▲ Best").first.click()

        expect(page.locator(".turn .name")).to_have_text(
            ["user", "assistant", "tool · add", "assistant", "reference answer"]
        )
        expect(page.locator(".call")).to_contain_text('add({"a":2,"b":3})')
        expect(card(page, "Notes")).to_contain_text(MARKUP)
        episode = log.episodes[int(page.url.rpartition("number=")[2])]
        assert episode["step"] == 2 and episode["reward"] == 1
        assert "".join(page.locator(".token").all_text_contents()) == f"{calculator.CALL}<|end|>5<|end|>"
        assert "47, 134, 201" in page.locator(".token").first.evaluate("token => token.style.background")  # pushed up
        page.select_option("[name=colour]", "sampler_logprobs")
        page.reload()
        expect(page.locator("[name=colour]")).to_have_value("sampler_logprobs")
        assert f"sampler's log-probability: {episode['calls'][1]['logprobs'][0]:.3}"[:-1] in page.locator(".token").nth(
            -2
        ).get_attribute("title")

        page.keyboard.press("r")
        expect(page.get_by_role("heading", name="18 episodes")).to_be_visible()
        expect(card(page, f"The reward of record {episode['record']}").locator(".point")).to_have_count(3)
    assert tree(runs) == before


@pytest.mark.parametrize("is_file", [False, True])
def test_filters_and_a_search(page, runs, tmp_path, is_file):
    assert main(["view", str(runs / "agent"), "--html", str(tmp_path / "report.html")]) == 0
    trained = [row for row in isograd.read_run(runs / "agent").episodes if row["split"] == "train"]
    trained = [row for number, row in enumerate(trained) if not is_file or number % 18 < 12]
    with viewer(runs / "agent") as (address, _):
        address = (tmp_path / "report.html").as_uri() if is_file else address
        for query, keep in {
            "failed=true": lambda row: "failure" in row,
            "low=1&source=sums": lambda row: row["reward"] == 1 and row["source"] == "sums",
            "high=0&step=3": lambda row: row["reward"] == 0 and row["step"] == 3,
            "search=assistant": lambda row: False,
            "search=ONERROR": lambda row: "failure" in row,
        }.items():
            page.goto(f"{address}#view=list&{query}")
            expect(page.locator("h2")).to_contain_text(f"{sum(map(keep, trained))} episode")
        shares = page.locator(".js-plotly-plot").evaluate("plot => plot.data[0].y")
        assert shares == pytest.approx([0 if is_file else 6 / 18] * 3)
        page.keyboard.press("/")
        page.keyboard.press("Control+a")
        page.keyboard.type("no such words\n")
        expect(page.get_by_text("Nothing passes these filters")).to_be_visible()
        page.goto(f"{address}#view=row&number=0")
        expect(page.locator(".token").first).to_have_text("<tool_call>")


def test_part_of_a_group_is_not_ranked_and_a_live_page_keeps_the_focus(page, runs, tmp_path):
    live = Path(shutil.copytree(runs / "agent", tmp_path / "live"))
    rows = [{"step": 1, "group": 0, "reward": reward, "completion": "Yes."} for reward in (1, 1, 1, 0)]
    (live / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with viewer(live) as (address, _):
        page.goto(f"{address}#view=list&step=1&low=1")
        expect(page.locator("main .note")).to_have_text("3 of this group's 4 episodes are shown.")
        expect(page.get_by_text("Best")).to_have_count(0)
        page.get_by_text("1 more").click()
        for name in ("samples.jsonl", "metrics.jsonl"):
            with (live / name).open("a") as log:
                log.write(json.dumps(rows[0] | {"step": 4}) + "\n")
        expect(page.get_by_role("link", name="Step 4 →")).to_be_visible()
        expect(page.locator("details[open] summary")).to_be_focused()


def test_records_by_loss_and_both_sides_of_a_pair(page, runs):
    with viewer(runs / "sft", runs / "dpo") as (address, _):
        page.goto(address)
        expect(page.locator("table").first.locator("tr").filter(has_text="lr")).to_have_text("lr0.000010.001")
        expect(card(page, "loss").locator(".legend > span")).to_have_count(2)
        card(page, "loss").locator(".legend a").first.click()
        expect(page.locator(".reply")).to_have_count(3)
        losses = sorted((row["loss"] for row in isograd.read_run(runs / "sft").losses[-3:]), reverse=True)
        shown = [float(text.split()[1]) for text in page.locator(".reply .facts").all_text_contents()]
        assert shown == pytest.approx(losses, rel=1e-3)
        page.locator(".reply").filter(has_text="onerror").first.click()
        expect(page.locator(".reasoning")).to_contain_text("Let me see.")
        expect(page.get_by_text("Train with --log-tokens")).to_be_visible()

        page.goto(f"{address}#view=row&run=dpo&number=4")
        expect(page.locator(".tokens")).to_have_count(2)
        assert "".join(page.locator(".tokens").last.locator(".token").all_text_contents()) == f"{MARKUP}<|end|>"
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_live_run_a_resumed_one_and_a_damaged_one(page, runs, tmp_path):
    live, broken = (Path(shutil.copytree(runs / "agent", tmp_path / name)) for name in ("live", "broken"))
    (broken / "config.yaml").write_text("{")
    (broken / "metrics.jsonl").write_text('{"step": 1, "reward": 7}\n\0\0\n{"step": 2, "rew')
    (broken / "samples.jsonl").write_text('{"step": 1, "calls": 3, "prompt": [[]]}\n')
    with viewer(tmp_path) as (address, _):
        page.goto(address)
        for words in ("config.yaml is missing or damaged", "1 of its lines are damaged", "half written"):
            expect(page.get_by_text(words)).to_be_visible()
        with (live / "metrics.jsonl").open("a") as log:
            log.write(json.dumps({"step": 4, "reward": 123}) + "\n")
        (live / "alarms.jsonl").write_text(json.dumps({"step": 4, "text": MARKUP}) + "\n")
        expect(card(page, "reward").locator(".legend")).to_contain_text("live123")
        expect(page.locator(".alarm").last).to_contain_text(MARKUP)
        (live / "metrics.jsonl").write_text(json.dumps({"step": 1, "reward": 456, "other": "x" * 9999}) + "\n")
        expect(card(page, "reward").locator(".legend")).to_have_text("broken7live456")
        page.goto(f"{address}#view=row&run=broken&number=0")
        expect(page.get_by_role("alert")).to_contain_text("damaged")
        page.goto(f"{address}#view=list&run=live&step=9")
        expect(page.get_by_role("link", name="← Step 3")).to_be_visible()
    expect(page.get_by_text("The viewer has ended").first).to_be_visible()


def test_an_episodes_images(page, tmp_path):
    seeing.draw(tmp_path)
    model, data = (
        seeing.Seer("llava", tmp_path / "model").folder,
        [{"question": MARKUP, "image": str(tmp_path / "a.png")}],
    )
    options = {"reward": lambda completion_ids: list(map(sum, completion_ids)), "max_new_tokens": 2, "log_tokens": True}
    isograd.grpo(model=model, data=data, train_on_truncated=True, output=tmp_path / "run", **options)
    assert main(["view", str(tmp_path / "run"), "--html", str(tmp_path / "report.html")]) == 0
    page.goto(f"{(tmp_path / 'report.html').as_uri()}#view=row&number=1")
    expect(page.locator(".turn img")).to_have_js_property("naturalWidth", 40)
    expect(page.locator(".context").first).to_contain_text("[9 tokens of an image]")
    page.keyboard.press("u")
    expect(page.locator(".asked .text")).to_have_text(f"[image] {MARKUP}")


def test_a_run_of_an_earlier_release(page):
    with viewer(Path(__file__).parents[1] / "data/stored/rollout-run-2") as (address, _):
        page.goto(f"{address}#view=list&step=1")
        page.locator(".reply").first.click()
        expect(page.locator(".turn .name")).to_have_text(["user", "assistant"])


def test_it_needs_the_token_and_serves_nothing_outside_its_runs(runs, tmp_path):
    run = Path(shutil.copytree(runs / "sft", tmp_path / "run"))
    (run / "losses.jsonl").unlink()
    (run / "losses.jsonl").symlink_to(runs / "dpo/losses.jsonl")
    with viewer(run) as (address, _), httpx.Client(trust_env=False) as client:
        base, _, token = address.partition("/?")
        assert base.startswith("http://127.0.0.1:")
        for path in ("/", "/overview", "/overview?token=wrong", "/rows?run=run&token=%C3%A9"):
            assert client.get(base + path).status_code == 403
        assert client.get(f"{base}/config.yaml?{token}").status_code == 404
        assert client.post(f"{base}/rows?{token}").status_code == 501
        assert "unknown run" in client.get(f"{base}/rows?run={runs / 'dpo'}&{token}").json()["error"]
        assert "symbolic link" in client.get(f"{base}/rows?run=run&log=records&{token}").json()["error"]


def test_a_report_is_bounded_and_replaces_only_a_report(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("isograd.viewer.report._BYTES_OF_ROWS", 60_000)
    for _ in range(2):
        assert main(["view", str(runs), "--html", str(tmp_path / "report.html")]) == 0
    answers = (tmp_path / "report.html").read_text().partition('application/json">')[2].partition("</script>")[0]
    assert 0 < len(json.dumps([run["sample"] for run in json.loads(answers)["runs"]])) < 60_000
    assert main(["view", str(runs), "--html", str(runs / "sft/metrics.jsonl")]) == 2
    assert main(["view", str(tmp_path)]) == 2 and "holds no run" in capsys.readouterr().err
