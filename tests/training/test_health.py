import agents
import pytest

from burnish.training.monitoring.health import Health

GAP = "sampling/sampling_logp_difference/mean"
HEALTHY = {
    "grad_norm": 1.0,
    "groups": 4,
    "reward": 0.3,
    "best_reward": 1.0,
    "entropy": 1.2,
    "frac_groups_without_signal": 0.5,
    "completions/clipped_ratio": 0.1,
    GAP: 0.02,
}
FLAT, CUT = {"frac_groups_without_signal": 1.0}, {"completions/clipped_ratio": 0.9}
SKIPPED = {"grad_norm": None}


def findings(changes):
    """(step, kind) for a run whose steps differ from a healthy one by `changes`. Step None is the end."""
    health, found = Health(), []
    for step, change in enumerate(changes, 1):
        metrics = {name: value for name, value in (HEALTHY | change).items() if value is not None}
        found += [(step, kind) for kind in health.see(metrics).values()]
    return found + [(None, kind) for kind in health.finish().values()]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (FLAT, (28, "flat_groups")),
        (CUT, (26, "cut_off")),
        ({"entropy": 0.01}, (30, "entropy_collapse")),
        ({GAP: 0.3}, (22, "sampler_gap")),
        ({"sampling/frac_suppressed_tokens": 0.7}, (25, "suppressed_tokens")),
        (SKIPPED, (23, "nonfinite_gradient")),
    ],
)
def test_a_lasting_symptom_is_told_once(change, expected):
    assert findings([{}] * 20 + [change] * 60) == [expected]


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param([{}] * 100, id="steady"),
        pytest.param(([FLAT] * 7 + [{}]) * 10, id="a hard task, where one group in many has a signal"),
        pytest.param([CUT, CUT, {}, {}, {}] * 10, id="some batches of long answers"),
        pytest.param([CUT] * 8 + [{}] * 20, id="a model that has learned to stop"),
        pytest.param([{}] * 20 + [SKIPPED] + [{}] * 20, id="one bad gradient"),
        pytest.param([{"entropy": 0.02}] * 50, id="a model that was sure from the start"),
        pytest.param([{}] + [{"entropy": 0.01, "reward": 0.97}] * 50, id="a task that has been solved"),
        pytest.param([{}] + [{"entropy": 0.0}] * 50, id="steps with no token to train"),
        pytest.param([{"reward": None}] + [{"reward": None, "entropy": 0.01} | CUT] * 50, id="no rewards"),
    ],
)
def test_a_healthy_run_is_left_alone(changes):
    assert findings(changes) == []


def test_a_short_run_is_judged_at_its_end():
    assert findings([FLAT | SKIPPED] * 2) == [(None, "flat_groups"), (None, "nonfinite_gradient")]
    assert findings([FLAT, {}]) == []


@pytest.mark.parametrize("is_logged", [False, True])
def test_log_completions_is_advised_only_if_it_is_off(is_logged, tmp_path, caplog):
    rewards = [lambda prompts: [0.0, 1.0], lambda prompts: [1.0, 1.0]]
    agents.play(tmp_path, "So", tools=[agents.add], reward_funcs=rewards, options={"log_completions": is_logged})
    [advice] = [message for message in caplog.messages if "nothing but 1" in message]
    assert ("completions.jsonl" in advice, "log_completions" in advice) == (is_logged, not is_logged)


def test_a_long_run_hears_once_of_a_reward_that_has_not_varied():
    health, found = Health(["constant", "between_steps", "within_steps"]), []
    for step in range(1, 151):
        values = {"constant": (0.1, 1e-17), "between_steps": (step == 50, 0), "within_steps": (0.5, 0.5)}
        metrics = {f"rewards/{name}/mean": mean for name, (mean, _) in values.items()}
        metrics |= {f"rewards/{name}/std": std for name, (_, std) in values.items()}
        found += [(step, message.split(" in this run")[0]) for message in health.see(HEALTHY | metrics)]
    assert found == [(100, "The reward constant has given nothing but 0.1")]
    assert health.finish() == {}
