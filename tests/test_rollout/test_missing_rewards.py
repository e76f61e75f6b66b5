"""No held-out task leaves a mean, and an agent gains nothing by running out of turns."""

import json
from pathlib import Path

import httpx
import pytest
import tiny
from pytest import approx

import isograd
from isograd import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")
LIMITS = {"max_turns": 2, "max_new_tokens": 2}


@pytest.fixture(scope="module")
def agent():
    """It ends each episode as its record says: with that reward, or in one of the ways that give none."""
    with httpx.Client(trust_env=False, timeout=60) as client:

        def play(record, base_url, api_key):
            for turn in range(3 if record["ends"] == "out of turns" else 1):
                body = {"messages": [{"role": "user", "content": f"Turn {turn}"}]}
                client.post(
                    f"{base_url}/chat/completions", json=body, headers={"x-api-key": api_key}
                ).raise_for_status()
            if record["ends"] == "raises":
                json.loads("what the policy wrote")
            return {"none": None, "nan": float("nan")}.get(record["ends"], record["ends"])

        yield play


def tasks(*endings):
    return [{"ends": ending} for ending in endings]


@pytest.mark.parametrize("ending", ["out of turns", "raises", "none", "nan"])
def test_a_task_with_no_reward_counts_as_zero(model_dir, agent, ending):
    result = isograd.eval(model=model_dir, data=tasks(1, ending, ending, ending), agent=agent, **LIMITS)
    assert [result[name] for name in ("reward", "reward/play", "pass@1", "scored_frac/play")] == [0.25] * 4


@pytest.mark.parametrize("finished", [-1, 0])
def test_where_zero_may_be_good_there_is_no_mean_unless_the_user_states_a_reward(model_dir, agent, finished):
    options = {"model": model_dir, "data": tasks(finished, "out of turns", "raises", "none"), "agent": agent, **LIMITS}
    with pytest.warns(Notice, match="no mean for reward: .*--missing-reward"):
        assert not {"reward", "reward/play"} & isograd.eval(**options).keys()
    result = isograd.eval(**options, missing_reward=-5, pass_reward=-9)
    assert (result["reward"], result["pass@1"]) == ((finished - 15) / 4, 0.25)


def test_a_lost_reward_counts_beside_the_other_rewards(model_dir, agent):
    def bonus(completions):
        return [10] * len(completions)

    data = tasks(-1, "out of turns")
    result = isograd.eval(model=model_dir, data=data, agent=agent, reward=bonus, missing_reward=-3, **LIMITS)
    assert [result[name] for name in ("reward", "reward/play", "reward/bonus")] == [8, -2, 10]


def test_each_functions_own_mean_is_over_all_tasks(model_dir):
    def picky(completions, score, log_metric):
        log_metric("logged", 7)
        return score

    def steady(completions):
        return [0.5] * len(completions)

    data = [{"prompt": "Go:", "score": 1, "weight": 2}, {"prompt": "Go on:", "score": None, "weight": 6}]
    result = isograd.eval(model=model_dir, data=data, reward=[picky, steady], max_new_tokens=1)
    names = ("reward", "reward/picky", "scored_frac/picky", "reward/steady", "reward/logged")
    assert [result[name] for name in names] == [0.75, 0.25, 0.25, 0.5, 7]


def test_an_evaluation_in_which_nothing_has_a_reward_is_an_error(model_dir, agent):
    with pytest.raises(InputError, match=r"no episode has a reward.*--missing-reward"):
        isograd.eval(model=model_dir, data=tasks("none", "out of turns"), agent=agent, **LIMITS)


def test_eval_says_when_most_replies_were_cut(model_dir):
    with pytest.warns(Notice, match=r"most replies \(100%\) were cut off.*--max-new-tokens"):
        isograd.eval(model=model_dir, data=[{"prompt": "Go:", "answer": "a"}], reward="exact_match", max_new_tokens=1)


@pytest.mark.parametrize(("all_done", "one_done"), [(0.5, 1.0), (-0.5, -0.1)])
def test_the_best_model_is_not_the_one_that_finishes_only_the_easy_task(cli, all_done, one_done):
    def reward(completions, easy, trainer_state):
        if trainer_state.global_step < 2:
            return [all_done] * len(completions)
        return [one_done if is_easy else None for is_easy in easy]

    data = [{"prompt": f"Task {index}:", "easy": index == 0} for index in range(4)]
    options = {"steps": 2, "eval_every": 1, "batch_size": 1, "group_size": 2, "max_new_tokens": 1, "output": "run"}
    isograd.grpo(
        model=cli.model,
        data=[{"prompt": "Go", "easy": True}],
        eval_data=data,
        reward=reward,
        keep_best="eval_reward",
        **options,
    )
    best = json.loads(Path("run/best/best.json").read_text())
    assert (best["step"], best["value"]) == (1, all_done)


def test_keep_best_is_refused_before_the_first_step_if_there_is_no_mean(cli, agent):
    options = {"data": tasks(1), "eval_data": tasks(-1, "raises"), "keep_best": "eval_reward", "output": "run"}
    with pytest.raises(InputError, match=r"keep_best names eval_reward.*--missing-reward"):
        isograd.grpo(model=cli.model, agent=agent, **options, **LIMITS)


@pytest.mark.parametrize(("finished", "stated", "lost"), [(1, None, 0), (-2, None, -2), (1, -1, -1)])
def test_an_agent_that_runs_out_of_turns_is_trained_on_with_a_low_reward(cli, agent, finished, stated, lost):
    endings = [finished, "out of turns", "out of turns", "raises"]

    def play(record, base_url, api_key):
        return agent({"ends": endings.pop()}, base_url, api_key)

    options = {"steps": 1, "batch_size": 1, "group_size": 4, "missing_reward": stated, "output": "run"}
    (row,) = isograd.grpo(model=cli.model, data=[{"task": 1}], agent=play, **options, **LIMITS).metrics
    played = [episode for episode in cli.rows("run/samples.jsonl") if "failure" not in episode]
    assert sorted(episode["reward"] for episode in played) == [lost, lost, finished]
    assert row["reward"] == approx((finished + 2 * lost) / 3)
    assert row["tokens"] == sum(len(episode["completion_ids"]) for episode in played)
    assert (row["grad_norm"] > 0) == (lost != finished)


def test_a_held_out_reply_that_is_cut_off_stays_in_the_loss_of_distillation(cli):
    cli.write("d.jsonl", [{"prompt": "Go:"}])
    cli.write("e.jsonl", [{"prompt": f"Task {index}:"} for index in range(24)])
    line = f"distill --teacher {tiny.save(cli.path / 'teacher', seed=1)} --data d.jsonl --eval-data e.jsonl --steps 1"
    line += " --batch-size 16 --max-new-tokens 2 --stop-tokens " + " ".join(map(str, range(3, 60)))
    (kept,), (filtered,) = cli.run(line), cli.run(f"{line} --no-train-on-truncated", "filtered")
    assert filtered["initial_eval_loss"] == kept["initial_eval_loss"] > 0


def test_a_task_that_fails_does_not_count_as_zero_once_a_wrong_answer_has_counted_as_less(cli):
    def reward(completions, easy, trainer_state, log_metric):
        log_metric("accuracy", 1.0)
        hard = -1.0 if trainer_state.global_step < 2 else None
        return [1.0 if is_easy else hard for is_easy in easy]

    data = [{"prompt": f"Task {index}:", "easy": index == 0} for index in range(4)]
    options = {"steps": 2, "eval_every": 1, "batch_size": 1, "group_size": 2, "max_new_tokens": 1, "output": "run"}
    training = [{"prompt": "Go", "easy": True}]
    first, second = isograd.grpo(model=cli.model, data=training, eval_data=data, reward=reward, **options).metrics
    assert (first["eval_reward"], first["eval_reward/accuracy"]) == (-0.5, 1.0)
    assert second.keys().isdisjoint({"eval_reward", "eval_reward/reward", "eval_reward/accuracy"})
