"""Ranks share out sampling and rewards, and train as one process does. check_sampling.py has the other layouts."""

from parallel.sampled import CASES, LAYOUTS, check_on_two_ranks


def test_two_sharded_ranks_sample_score_and_learn_as_one_process(tmp_path):
    cases = {name: CASES[name] for name in ("single turns", "environment", "rollout_func for one prompt")}
    alone = check_on_two_ranks(tmp_path, LAYOUTS["fsdp"], cases)
    assert len(alone["single turns"].journal) == 2 * (6 + 6)  # each step's, and its evaluation's
    assert alone["environment"].logs[0]["episodes/mean_turns"] > 1
