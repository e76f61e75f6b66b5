"""The rewards that --reward knows by name."""

import re

import numpy as np
import pytest

from isograd import InputError
from isograd.rollout.rewards.builtin import accepted_answers, builtin_reward
from isograd.rollout.rewards.grader import MathGrader


def test_built_in_rewards():
    cases = [
        (" 42\n", "Six sevens.\n#### 42"),
        ("So it is $\\frac{1}{2}$.", "0.5"),
        ("The answer is 1,000", 1000),
        ("41", "42"),
    ]
    exact_match, math = builtin_reward("exact_match"), builtin_reward("math")
    assert [exact_match(reply, answer) for reply, answer in cases] == [1, 0, 0, 0]
    assert [math(reply, answer) for reply, answer in cases] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (18.0, ["18", "18.0"], ["180"]),
        (np.float32(0.1), ["0.1"], ["0"]),
        (0, ["0"], [""]),
        (True, ["True", "true"], ["1", "False"]),
        ([7], ["7"], ["[7]"]),
        (["Oslo", "Christiania", "", None], ["Oslo", "Christiania"], ["", "None", "Bergen"]),
        (("Oslo", 1624), ["Oslo", "1624"], ["Bergen"]),
        (np.array(["Oslo", "Christiania"]), ["Oslo", "Christiania"], ["Bergen"]),
        ({"value": "Oslo", "aliases": ["Christiania"], "type": "Entity"}, ["Oslo", "Christiania"], ["Entity"]),
        ({"text": ["Oslo", "in Oslo"], "answer_start": [4, 1]}, ["Oslo", "in Oslo"], ["4"]),
        ({"target": ["Oslo", "Christiania"]}, ["Oslo", "Christiania"], ["target"]),
        ("[1, 2]", ["[1, 2]"], ["1"]),
        (["['a', 'b']"], ["['a', 'b']"], ["a"]),
    ],
)
def test_answers_as_data_sets_hold_them(answer, right, wrong):
    exact_match = builtin_reward("exact_match")
    assert [exact_match(reply, answer) for reply in right + wrong] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ('["Oslo", "Christiania"]', "spells a list"),
        ("['Oslo' 'Christiania']", "spells a list"),
        ('{"text": ["Oslo"], "answer_start": [4]}', "spells a list"),
        ([], "is empty"),
        (" ", "is empty"),
        ([None], "is empty"),
        (float("nan"), "is empty"),
        ({"text": [], "answer_start": []}, "is empty"),
        ({"city": "Oslo"}, "no text, number or list"),
        ([["Oslo"], ["Bergen"]], "no text, number or list"),
        ([3, 4], "one answer with several parts"),
    ],
)
def test_an_answer_that_could_be_misread_is_refused(answer, message):
    with pytest.raises(InputError, match=message):
        accepted_answers(answer)


def test_such_an_answer_is_refused_as_the_data_is_read(cli):
    cli.write("d.jsonl", [{"prompt": "Go:", "answer": ["a", "b"]}, {"prompt": "Go:", "answer": {"city": "Oslo"}}])
    assert re.search(r"d.jsonl\D+2: the answer .* is no text", cli.error("grpo --data d.jsonl --reward exact_match"))


@pytest.mark.slow
def test_a_reply_that_cannot_be_graded_in_time_gets_zero():
    grader = MathGrader(seconds=2)
    with pytest.warns(match="cannot grade"):
        assert grader("$9^{9^{9^{9}}}$", "1") == 0
    assert grader("1", "1") == 1


@pytest.fixture(scope="module")
def math():
    return builtin_reward("math")


@pytest.mark.filterwarnings("error::isograd.Notice")
@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\$18.90", r"\boxed{\$18.90}", r"\boxed{\$18}"),
        ("$18.90", "It costs 18.9", "It costs 19"),
        (r"\dfrac{3}{4}", r"\boxed{0.75}", r"\boxed{\frac{4}{3}}"),
        (r"10,\!080", r"\boxed{10080}", r"\boxed{10}"),
        (r"90^\circ", r"\boxed{90}", r"\boxed{45^\circ}"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", r"\boxed{(3, \pi)}"),
        (r"\text{east}", r"\boxed{\text{east}}", r"\boxed{\text{west}}"),
        (r"Halve $14$ to get $\boxed{7}$, not $8$.", "It is 7", "It is 8"),
        ("She pays $2 * 600 = $<<2*600=1200>>1,200.\n#### 1,200", "She pays $1200.", "She pays $200."),
        ("#### Steps\nSo $\\boxed{5}$.\n#### Check\nWe have $2+1=3$.", "It is 5", "It is 3"),
        (2e-05, r"\boxed{0.00002}", r"\boxed{0.0002}"),
        (["1/2", "50"], r"\boxed{0.5}", r"\boxed{2}"),
        ("4.5e33", r"\boxed{4.5 \times 10^{33}}", r"\boxed{4.5}"),
    ],
)
def test_answers_as_math_and_gsm8k_write_them(math, reference, right, wrong):
    assert (math(right, reference), math(wrong, reference)) == (1, 0)


def test_a_reference_that_cannot_be_parsed_is_reported(math):
    with pytest.warns(match="cannot parse the reference answer 'none of these will do'"):
        assert [math(reply, "none of these will do") for reply in ("none of these will do", "4")] == [1, 0]
