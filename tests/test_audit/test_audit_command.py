"""`isograd audit`: its exit codes, and its text, JSON and HTML reports."""

import json

import pytest
from audit_steps import GALLERY_FILE

from isograd.audit import Finding, Report, assert_clean
from isograd.audit.report import as_html, as_text
from isograd.cli import main


def test_json_and_html_reports(tmp_path, capsys):
    # The name must be escaped in the page, and what the file prints must stay out of the JSON.
    step_file = tmp_path / "<b>.py"
    step_file.write_text(GALLERY_FILE.read_text() + "\nprint('loading')\n")
    page_file = tmp_path / "page.html"
    assert main(["audit", f"{step_file}:mean_of_means", "--json", "--html", str(page_file)]) == 1

    report = json.loads(capsys.readouterr().out)
    results = {"verdict", "findings", "aggregation", "cut_difference", "weights"}
    assert set(report) == results | {"probes", "not_applied", "open_questions", "precision"}
    (finding,) = report["findings"]
    assert list(finding) == ["fault", "cause", "input", "right", "seen", "mend"]
    assert (finding["fault"], finding["input"]) == ("mean_of_means", "[1] [3]")
    assert (finding["right"], finding["seen"]) == ("weights 0.25 0.25 0.25 0.25", "weights 0.5 0.167 0.167 0.167")
    assert report["not_applied"]["returned metrics"].startswith("fix mean_of_means first")

    page = page_file.read_text()
    assert "&lt;b&gt;.py" in page
    assert "<b>" not in page


def test_printed_reports_label_the_fix():
    finding = Finding("dead_kl", input="[1, 3]", right="another gradient", seen="the same gradient")
    report = Report([finding])
    (fix_line,) = [line for line in as_text(report).splitlines() if finding.mend in line]
    assert fix_line.split()[1] == "fix"
    assert f"<th>fix</th><td>{finding.mend}</td>" in as_html(report, "title")


def test_a_clean_step_exits_0_and_lists_skipped_checks(capsys):
    assert main(["audit", f"{GALLERY_FILE}:token_mean"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Clean.")
    assert "Not probed: packed rows" in output


@pytest.mark.slow
def test_settings_reach_the_adapter(capsys):
    assert main(["audit", "isograd", "--set", "objective=ppo", "kl_coef=1e-1", "--ranks", "2", "--json"]) == 0
    # The default objective, sft, is clean too, but has no reference to change.
    assert "changed reference log-probabilities" in json.loads(capsys.readouterr().out)["probes"]


def test_an_aggregation_that_could_not_be_checked_is_not_clean():
    def step(model, micro_batches):
        losses = [model(**batch, num_items_in_batch=1).loss for batch in micro_batches]
        (sum(losses) + sum(weight.square().sum() for weight in model.parameters())).backward()

    with pytest.raises(AssertionError, match="the audit is inconclusive"):
        assert_clean(step, aggregation="token_mean")


def test_a_message_holds_no_secret_of_the_step_or_of_a_setting(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2hunter2")
    (tmp_path / "s.py").write_text("import os\ndef step(model, batches):\n    raise OSError(os.environ['HF_TOKEN'])")
    assert main(["audit", f"{tmp_path}/s.py:step"]) == 2
    assert main(["audit", "isograd", "--set", "hub_token=[hunter2"]) == 2
    errors = capsys.readouterr().err
    assert "OSError" in errors and "hub_token" in errors and "hunter2" not in errors


def test_an_unknown_adapter_exits_2_with_a_suggestion(capsys):
    assert main(["audit", "trl-grp"]) == 2
    assert "Did you mean 'trl-grpo'?" in capsys.readouterr().err


def test_a_step_that_never_reads_its_batch_is_not_clean():
    def step(model, micro_batches):
        sum(weight.square().sum() for weight in model.parameters()).backward()

    with pytest.raises(ValueError, match="does not depend on its batch"):
        assert_clean(step)
