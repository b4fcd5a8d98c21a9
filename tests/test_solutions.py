"""`accuracy_reward` on solutions as datasets spell them."""

import re
from decimal import Decimal
from fractions import Fraction

import pytest
from math_verify import parse

from burnish.rewards import accuracy_reward
from burnish.rewards.solutions import parse_solution

BARE = [
    *(r"2\sqrt{3}", r"9\pi", r"\sqrt{2}", r"2\sqrt3", r"\sqrt[3]{5}", r"1 \pm \sqrt{19}", "2√3", "9π", "2*sqrt(3)"),
    *(r"\frac{\sqrt{3}}{2}", r"\dfrac{3}{4}", r"\frac34", r"\frac 59", r"-\frac{1}{2}", r"137 \frac{1}{2}", "3/4"),
    *("(1,2)", "(3, -4, 5)", r"\left( 3, \frac{\pi}{2} \right)", r"\langle 1, 2 \rangle", "3:4"),
    *("[2,5)", r"(-\infty, 3]", r"(0,9) \cup (9,36)", r"x \in [-2,7]", "x > 3", r"-2 \le x < 5"),
    *("2^{10}", "2^3", "x^2+2x+1", r"3 \times 10^{8}", "e^{2}", "3R^2", "x²", "1e-5", "(a+5)(b+2)"),
    *(r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", r"\begin{pmatrix} -1/3 \\ 2/3 \end{pmatrix}"),
    *(r"\{1,2,3\}", "1,-2", "3,5", r"2 \text{ or } 3", r"\emptyset", r"\mathbb{R}"),
    *(r"2\sqrt{3}\text{ cm}", r"2\sqrt{3} meters", r"\frac{45}{2}^\circ", r"33\frac{1}{3}\%", r"4:30\text{ p.m.}"),
    *(r"\text{Evelyn}", r"\text{(C)}", r"\text{no solution}", "B", r"\overline{ABCD}"),
    *("3+4i", "6 - 5i", "-2i", r"3+2\mathrm{i}", r"2\mathbf{i}+3\mathbf{j}"),
    *("y = 2x + 3", "x^2+y^2=25", "5x - 7y + 11z + 4 = 0", r"\frac{dy}{dx} = 2x"),
    *("1,000", "1{,}000", r"10,\!080", r"1\,000", "1 000", r"\$32,\!348"),
    *("4ab", "2+3t", "2t", r"2\pi r h", r"\frac{1}{2} bh", r"\log_2 3", r"2\sin x \cos x", "5!", r"\binom{5}{2}"),
]


def judged(solution, *answers):
    return accuracy_reward([rf"So it is $\boxed{{{answer}}}$." for answer in answers], [solution] * len(answers))


@pytest.mark.parametrize("solution", BARE)
def test_a_bare_answer_is_paid_and_no_number_inside_it_is(solution):
    numbers = sorted({"2", *re.findall(r"\d+", solution)})
    assert judged(solution, solution, *numbers) == [1.0] + [0.0] * len(numbers)


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (r"2\sqrt3", r"\sqrt{12}", r"3\sqrt2"),
        (r"2\sqrt{3}", r"2\sqrt3", "2√2"),
        (r"\frac34", "0.75", r"\frac43"),
        (r"1\,000", "1000", "0"),
        ("1000", r"1\,000", r"10\,000"),
        (r"10,\!080", "10080", "10.08"),
        ("(1,2)", r"\left(1, 2\right)", "(2,1)"),
        ("[2,5)", r"\left[2, 5\right)", "[2,5]"),
        ("4ab", "4ba", "4bc"),
        ("20", r"\frac{1}{2} 40", r"\frac{1}{2} 4"),
        (r"\frac9{19}", "9/19", r"\frac{9}1"),
        ("sqrt(2)", r"\sqrt2", "2"),
        ("20m", "20", "2"),
        ("2**3", "8", "6"),
        (r"5\text{ cm}", "5", r"6\text{ cm}"),
        ("9.8 m/s^2", "9.8", "2"),
        ("18 dollars", "18", "19"),
        ("90°", r"90^\circ", "45°"),
        (r"90^\circ", "90", "9"),
        (r"25\%", "0.25", "2.5"),
        ("x=5", "5", "x=6"),
        (r"\text{Evelyn}", "Evelyn", r"\text{Carla}"),
        (Fraction(1, 3), r"\frac{1}{3}", "1"),
        (Decimal("1E-5"), "0.00001", "1"),
        (1e16, "10^{16}", "1"),
        (-7, "-7", "7"),
    ],
)
def test_another_spelling_is_paid_and_another_value_is_not(solution, right, wrong):
    assert judged(solution, right, wrong) == [1.0, 0.0]


@pytest.mark.parametrize("solution", [None, float("nan"), "", "N/A", "hello", "Forty two"])
def test_a_row_without_a_solution_is_not_scored(solution):
    assert judged(solution, "4") == [None]


@pytest.mark.parametrize(
    "solution",
    [
        "She has 3 * 4 = <<3*4=12>>12 eggs.\n#### 12",
        "3 * 4 = 12",
        "It is 12",
        "A: 12",
        "答案是 12",
        r"Half of 24 is \frac{24}{2}, so the answer is 12.",
        r"Since $2x = 24$, we get $x = \boxed{12}$.",
        r"\(12\)",
    ],
)
def test_a_worked_solution_is_searched_for_its_answer(solution):
    assert parse_solution(solution, 5).readings == parse(solution)
    assert judged(solution, "12", "3") == [1.0, 0.0]
