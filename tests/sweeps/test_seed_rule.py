"""Tests of the sequential rule that adds seeds: its error rate, its power, and sweeps that use it."""

import dataclasses
import json
from unittest import mock

import numpy as np
import pytest
from scipy import stats

import moe
from moe.sweeps.experiment import load_experiment
from moe.sweeps.looks import compute_critical_values, get_looks
from moe.sweeps.plan import make_plan
from moe.sweeps.results import Results
from moe.sweeps.seed_rule import iter_seed_rounds
from moe.sweeps.verdicts import evaluate_claim

SIMULATION_COUNT = 2000
MAX_SIMULATED_ERROR_RATE = 0.05 + 2 * (0.05 * 0.95 / SIMULATION_COUNT) ** 0.5

# No arm trains. "far" differs clearly from "base", and "near" by about one standard deviation.
SYNTHETIC_EXPERIMENT = """
from dataclasses import dataclass

import numpy as np

import moe

CLAIMS = [moe.Claim(name, "loss", name, "higher", "base") for name in ("far", "near")]

@dataclass(frozen=True)
class Measure:
    mean: float
    stream: int

    def __call__(self, config, dataset, model):
        return {"loss": self.mean + np.random.RandomState([self.stream, config.train.seed]).normal()}

def get_config(size):
    config = moe.default_config(size)
    config.sweep.max_seeds = 20
    return config

def get_arms(config):
    means = {"base": 0, "far": 1000, "near": 1.5}
    return [moe.Arm(name, measure=Measure(means[name], index), train=False) for index, name in enumerate(means)]
"""

NULL_CLAIM = moe.Claim("", "loss", "near", "higher", "base")
NOISE_SAMPLERS = {
    "normal": lambda generator, shape: generator.normal(size=shape),
    "skewed": lambda generator, shape: generator.lognormal(size=shape),
    "heavy-tailed": lambda generator, shape: generator.standard_t(2, size=shape),
}


@pytest.fixture(scope="module")
def experiment_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("experiment") / "synthetic.py"
    path.write_text(SYNTHETIC_EXPERIMENT)
    return path


@pytest.fixture(scope="module")
def plan(experiment_path):
    return make_plan(load_experiment(experiment_path))


def simulate_sweep(plan, losses_by_arm):
    """Runs the seed rule on the given losses, and returns the first claim's verdict and the final seed counts."""
    rows = []
    for seed_round in iter_seed_rounds(plan, lambda: rows):
        rows[:] = [
            {"arm": name, "seed": seed, "loss": losses_by_arm[name][seed]}
            for name, count in seed_round.seed_counts.items()
            for seed in range(count)
        ]
    return evaluate_claim(plan.claims[0], rows, plan.looks), seed_round.seed_counts


def simulate_verdicts(plan, claims, losses):
    """Returns the verdict on the first of `claims` for each item of `losses`, which is [sweeps, arms, seeds]."""
    plan = dataclasses.replace(plan, claims=claims)
    # The rule does not read this estimate, which would take most of the time.
    with mock.patch("moe.sweeps.verdicts.estimate_required_seeds", lambda *_: None):
        return [simulate_sweep(plan, dict(zip(plan.arms, item, strict=True)))[0] for item in losses.tolist()]


def compute_word_rate(verdicts, *words):
    return np.mean([verdict.word in words for verdict in verdicts])


def test_looks_are_geometric_between_start_and_limit():
    assert get_looks(3, 20) == (3, 4, 6, 8, 12, 16, 20)
    assert get_looks(1, 5) == (1, 3, 4, 5)
    assert get_looks(8, 8) == (8,)


@pytest.mark.parametrize("looks", [get_looks(3, 20), get_looks(8, 50), get_looks(1, 5)])
def test_some_interval_misses_in_five_percent_of_sweeps_where_plain_intervals_miss_more(looks):
    samples = np.random.default_rng(1).normal(size=(20_000, looks[-1]))
    critical_values = compute_critical_values(looks)
    tests = {count: stats.ttest_1samp(samples[:, :count], 0, axis=1) for count in critical_values}
    has_miss = np.any([abs(test.statistic) > critical_values[count] for count, test in tests.items()], axis=0)
    has_plain_miss = np.any([test.pvalue < 0.05 for test in tests.values()], axis=0)
    assert 0.044 < has_miss.mean() < 0.053
    assert has_plain_miss.mean() > 0.09


def test_raising_max_seeds_keeps_earlier_boundaries():
    short_values = compute_critical_values(get_looks(3, 10))
    long_values = compute_critical_values(get_looks(3, 40))
    assert all(short_values[count] == long_values[count] for count in (3, 4, 6, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "has_other_claim"), [("normal", False), ("normal", True), ("skewed", False), ("heavy-tailed", False)]
)
def test_null_claim_holds_or_is_reversed_in_at_most_five_percent_of_sweeps(plan, noise, has_other_claim):
    # The margin is 3% of the noise, so equivalence never stops a sweep early, which is the worst case.
    losses = NOISE_SAMPLERS[noise](np.random.default_rng(0), (SIMULATION_COUNT, 3, 20))
    other_claim = moe.Claim("", "loss", "near", "higher", "far", max_half_width=0.001)
    verdicts = simulate_verdicts(plan, [NULL_CLAIM, other_claim] if has_other_claim else [NULL_CLAIM], losses)
    error_rate = compute_word_rate(verdicts, "holds", "reversed")
    print(f"{noise}, {has_other_claim=}: {error_rate:.2%}")
    assert 0.01 < error_rate <= MAX_SIMULATED_ERROR_RATE


@pytest.mark.slow
def test_stopping_at_first_significant_t_interval_exceeds_error_rate(plan, monkeypatch):
    plain_values = {count: stats.t.ppf(0.975, count - 1) for count in plan.looks}
    monkeypatch.setattr("moe.sweeps.intervals.compute_critical_values", lambda looks: plain_values)
    losses = np.random.default_rng(0).normal(size=(SIMULATION_COUNT, 3, 20))
    error_rate = compute_word_rate(simulate_verdicts(plan, [NULL_CLAIM], losses), "holds", "reversed")
    print(f"plain t-intervals: {error_rate:.2%}")
    assert error_rate > 2 * MAX_SIMULATED_ERROR_RATE


@pytest.mark.parametrize(("difference", "word", "max_median_seeds"), [(0.06, "holds", 6), (0, "equivalent", 12)])
def test_noise_of_two_points_is_decided_within_few_seeds(plan, difference, word, max_median_seeds):
    losses = np.zeros((200, 3, 20))
    losses[:, 2] = np.random.default_rng(0).normal(difference, 0.02, (200, 20))
    verdicts = simulate_verdicts(plan, [dataclasses.replace(NULL_CLAIM, max_half_width=0.04)], losses)
    assert compute_word_rate(verdicts, word) > 0.9
    assert np.median([verdict.seed_count for verdict in verdicts]) <= max_median_seeds
    assert all(np.ptp(verdict.interval) <= 0.08 for verdict in verdicts)


def test_required_seeds_suffice_as_max_seeds(plan):
    scores = stats.zscore(np.arange(20), ddof=1) + 0.5
    losses_by_arm = {"base": np.zeros(20), "far": np.zeros(20), "near": np.random.default_rng(0).permutation(scores)}
    rows = [{"arm": name, "seed": seed, "loss": losses_by_arm[name][seed]} for name in plan.arms for seed in range(20)]
    max_seeds = evaluate_claim(NULL_CLAIM, rows, plan.looks).required_seeds
    losses = np.zeros((200, 3, max_seeds))
    losses[:, 2] = np.random.default_rng(0).normal(0.5, 1, (200, max_seeds))
    verdicts = simulate_verdicts(dataclasses.replace(plan, looks=get_looks(3, max_seeds)), [NULL_CLAIM], losses)
    print(max_seeds, compute_word_rate(verdicts, "holds"))
    assert 0.7 < compute_word_rate(verdicts, "holds") < 0.92


def test_only_arms_of_undecided_claims_and_their_dependencies_get_more_seeds(plan):
    losses_by_arm = {"base": [0] * 20, "far": [9] * 20, "near": [1, -1] * 10}
    assert simulate_sweep(plan, losses_by_arm)[1] == {"base": 20, "far": 3, "near": 20}
    comparing_plan = dataclasses.replace(plan, experiment=dataclasses.replace(plan.experiment, has_comparison=True))
    assert simulate_sweep(comparing_plan, losses_by_arm)[1]["far"] == 20
    sharing_arms = {**plan.arms, "near": dataclasses.replace(plan.arms["near"], trained_by="far")}
    assert simulate_sweep(dataclasses.replace(plan, arms=sharing_arms), losses_by_arm)[1]["far"] == 20


@pytest.mark.parametrize(
    ("size", "overrides", "expected_looks"),
    [
        ("laptop", {"seeds": 5}, (5,)),
        ("laptop", {"max_seeds": 2}, (2,)),
        ("laptop", {"seeds": 5, "max_seeds": 9}, (5, 6, 8, 9)),
        ("smoke", {}, (3,)),
        ("smoke", {"max_seeds": 4}, (3, 4)),
    ],
)
def test_user_settings_take_precedence_over_max_seeds_of_experiment(experiment_path, size, overrides, expected_looks):
    assert make_plan(load_experiment(f"{experiment_path}:{size}"), overrides).looks == expected_looks


def test_max_seeds_below_seeds_is_rejected(plan):
    with pytest.raises(moe.InputError, match=r"max_seeds=4 is less than sweep\.seeds=5"):
        make_plan(plan.experiment, {"seeds": 5, "max_seeds": 4})


def test_trial_seeds_are_never_reported_and_do_not_grow(plan):
    largest_plan = make_plan(plan.experiment, {"seeds": 10_000})
    assert largest_plan.trial_seeds == plan.trial_seeds
    assert set(plan.trial_seeds).isdisjoint(largest_plan.possible_seeds)


def test_arm_without_claim_is_compared_with_baseline_at_its_swept_values(tmp_path):
    path = tmp_path / "arms.py"
    path.write_text(
        "import moe\n"
        "CLAIMS = [moe.Claim('', 'accuracy', 'b', 'lower', 'c')]\n"
        "def get_arms(config): return [moe.Arm(name, {'k': k}) for name, k in zip('abc', (1, 2, 3))]"
    )
    claims = make_plan(load_experiment(path), sweep={"temperature": [1, 2]}).claims
    assert [(claim.metric, *claim.arm_names) for claim in claims[2:]] == [
        ("loss", f"a, temperature={value}", f"c, temperature={value}") for value in (1, 2)
    ]


@pytest.mark.slow
def test_interrupted_or_extended_sweep_equals_fresh_sweep(experiment_path, tmp_path, monkeypatch, capsys):
    def run_and_read(name, **overrides):
        rows = moe.run_sweep(f"{experiment_path}:smoke", tmp_path / name, overrides=overrides)["rows"]
        claims = json.loads((tmp_path / name / "verdicts.json").read_text())["claims"]
        return [(row["arm"], row["seed"], row["loss"]) for row in rows], claims

    expected_rows, expected_claims = run_and_read("fresh", max_seeds=20)
    assert [claim["word"] for claim in expected_claims] == ["holds", "holds"]
    assert expected_claims[0]["seed_count"] == 3
    assert expected_claims[1]["seed_count"] > 4
    assert "“near” higher than “base” is inconclusive" in capsys.readouterr().err

    add_row = Results.add_row

    def add_row_and_interrupt(results, section, row):
        add_row(results, section, row)
        if row["seed"] == 4:
            raise KeyboardInterrupt

    run_and_read("resumed", max_seeds=4)
    with monkeypatch.context() as patch:
        patch.setattr(Results, "add_row", add_row_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_and_read("resumed", max_seeds=20)
    assert run_and_read("resumed", max_seeds=20) == (expected_rows, expected_claims)

    fixed_rows, _ = run_and_read("fresh", seeds=4)
    assert len(fixed_rows) == 12
    assert "also finished with max_seeds=20" in (tmp_path / "fresh/table.md").read_text()
