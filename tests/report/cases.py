"""Workdirs with synthetic rows, which need no training."""

import json

from moe.sweeps.experiment import load_experiment
from moe.sweeps.identity import build_manifest
from moe.sweeps.plan import make_plan
from moe.sweeps.provenance import read_provenance
from moe.sweeps.report_files import write_sweep_report
from moe.sweeps.results import Results
from moe.sweeps.scoreboard import write_verdicts
from moe.training.workdir import lock_workdir

EXPERIMENT = '''"""Does a second expert help?"""
import moe

CLAIMS = [
    moe.Claim("k=1 is worse", "accuracy", "k=1", "lower", "k=2", reference="12% less", reference_ratio=0.88),
    moe.Claim("k=1 is far worse", "loss", "k=1", "higher", "k=2", reference="1 nat more", reference_difference=1),
]

def get_arms(config):
    return [moe.Arm(name, {"k": k}) for name, k in [("k=1", 1), ("k=2", 2), *EXTRA_ARMS]]
'''
SEED_NOISE = (0, 0.01, -0.01, 0)


def make_row(arm_name, k, seed, loss_offset=0.0):
    """Returns a row whose scores improve with `k` up to 2, with a noise that is proportional to `k`."""
    noise = k * SEED_NOISE[seed]
    accuracy = 0.35 + 0.05 * min(k, 2) + noise
    scores = {"accuracy": accuracy, "exact_match": accuracy, "loss": 1 - 0.1 * min(k, 2) - 2 * noise + loss_offset}
    speed_ratio = 1 if k == 2 else (1.2, 1.1, 1.3, 1.2)[seed]
    return {
        "arm": arm_name,
        "seed": seed,
        **scores,
        "domains": {"arithmetic": scores},
        "learning_rate": 0.125,
        "active_params": 1000 * k,
        "train_flops": 10**9 * k,
        "train_tokens_per_s": 10_000 * speed_ratio,
        "train_speed_ratio": speed_ratio,
        "timing_baseline": "k=2",
        "custom_gap": -0.5,
    }


def create_workdir(workdir, extra_arms=(), overrides=(), data=(), loss_offsets=(0, 0, 0), extra_rows=()):
    """Creates a finished `workdir` with a seed for each of `loss_offsets`, and returns its plan and record."""
    path = workdir.parent / "experiment.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(EXPERIMENT.replace("EXTRA_ARMS", repr(extra_arms)), encoding="utf-8")
    plan = make_plan(load_experiment(f"{path}:smoke"), {"seeds": 3, **dict(overrides)}, data=data)
    with lock_workdir(workdir, build_manifest(plan)):
        results = Results(workdir, plan.experiment.name)
        results.record["environment"] = {"device": "CPU", "jax": "0"}
        for seed, offset in enumerate(loss_offsets):
            for name, arm in plan.arms.items():
                results.record["rows"].append(make_row(name, arm.config.model.moe.k, seed, offset))
        results.record["rows"] += extra_rows
        results.write_record()
        write_verdicts(workdir, plan, results.record)
    return plan, json.loads((workdir / "results.json").read_text())


def create_report(workdir, **options):
    """Creates `workdir` as `create_workdir` does, writes its report files, and returns its summary document."""
    plan, record = create_workdir(workdir, **options)
    return write_sweep_report(workdir, plan, record, read_provenance(workdir))


def get_table_columns(document, title_prefix):
    """Returns the cells of the table whose title starts with `title_prefix`, by header and then by first cell."""
    (table,) = [table for table in document.tables if table.title.startswith(title_prefix)]
    return {header: {row[0]: row[index] for row in table.rows} for index, header in enumerate(table.header)}
