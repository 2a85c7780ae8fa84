import ctypes
import importlib
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from moe.cli import environment
from moe.cli.main import main
from moe.config.presets import SIZES
from moe.sweeps.experiment import load_experiment
from moe.sweeps.plan import make_plan

ROOT = Path(__file__).parents[2]

INVALID_COMMANDS = [
    ("k_sweep --config.train.stpes=5", r"train\.stpes; the nearest is train\.steps"),
    ("k_sweep --sweep temprature=1,2", r"nearest is model\.moe\.temperature"),
    ("train --config.model.moe.k=17", "k=17 exceeds num_experts=16"),
    ("k_sweep --config.model.moe.num_experts=3", "arm 'k=4': k=4 exceeds num_experts=3"),
    ("train --sweep k=1,2,99", "k=99 exceeds"),
    ("k_sweep --config.model.moe.temperature=0", "temperature must be a finite number > 0"),
    ("k_sweep --config.temperature=nan", "temperature must be a finite number"),
    ("k_sweep --config.model.moe.k=3", r"sets model\.moe\.k itself and would undo"),
    ("temperature_sweep --sweep temperature=1,2", "would undo"),
    ("train --config.k=1 --sweep k=2,3", "both set and swept"),
    ("train --config.learning_rate=1 --config.learning_rates=1,2", "would undo"),
    ("train --config.vocab_size=9", "comes from the tokenizer"),
    ("k_sweep --config.normalize=true", "router could not learn"),
    ("train --config.steps=1.5", "steps must be an integer"),
    ("train --config.steps=1 --config.train.steps 2", "conflicting values 1 and 2"),
    ("train --config.steps", "requires a value"),
    ("train --config.balance=best", "one of none, aux_loss"),
    ("train --sweep optimizer=adamw,sgd", "sgd"),
    ("train --config.accumulate=999", "batch_tokens"),
    ("train --sweep k=2,2", "both named"),
    ("train --sweep bpe_vocab=300,400", "no effect"),
    ("k_sweep --config.seed=2147483647", "seed must be an integer >= 0 and < 2147483648"),
    ("k_sweep:huge", "unknown size 'huge'"),
    ("k_swep", "nearest is k_sweep"),
    ("train --data nothing.txt", r"nothing\.txt does not exist"),
    ("train --data ~nouser/x.txt", "~nouser is an unknown user"),
    ("train --data empty.txt", r"empty\.txt is empty"),
    ("train --data broken.jsonl", r"broken\.jsonl, line 2"),
    ("train --eval-data broken.jsonl", "needs --data"),
]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(environment, "_NVIDIA_DEVICE_FILE", tmp_path / "nvidiactl")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    return tmp_path


@pytest.mark.parametrize(("command", "message"), INVALID_COMMANDS)
def test_invalid_command_prints_one_line_error_and_creates_no_workdir(working_directory, capsys, command, message):
    assert main(["run", "--config", *command.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line) and not (working_directory / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--config.optimizer=adamw --config.schedule=wsd --config.max_seeds=8", [("adamw", "wsd", 8)]),
        (
            "--sweep optimizer=adamw,muon --config.schedule constant --config.max_seeds=4",
            [("adamw", "constant", 4), ("muon", "constant", 4)],
        ),
    ],
)
def test_optimizer_schedule_and_seed_limit_reach_every_arm(working_directory, monkeypatch, arguments, expected):
    configs = []

    def plan_sweep(experiment, workdir, *, overrides, sweep, **data):
        configs.extend(arm.config for arm in make_plan(load_experiment(experiment), overrides, sweep).arms.values())
        return {"rows": []}

    monkeypatch.setattr("moe.sweeps.runner.run_sweep", plan_sweep)
    assert main(["run", "--config", "train:smoke", *arguments.split()]) == 0
    assert [(config.train.optimizer, config.train.schedule, config.sweep.max_seeds) for config in configs] == expected


def test_invalid_commands_fail_before_jax_is_imported(working_directory):
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); from moe.cli.main import main\n"
        f"for command, _ in {INVALID_COMMANDS}: assert main(['run', '--config', *command.split()]) == 2\n"
        "import moe.cli.environment as e; e._has_cuda_plugin(); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [
        ("utf-16", "invalid UTF-8"),
        ("utf-16-le", "a NUL character, as in UTF-16 or binary data"),
        ("utf-16-be", "a NUL character, as in UTF-16 or binary data"),
    ],
)
def test_generate_rejects_utf16_prompt_file(working_directory, capsys, encoding, cause):
    (working_directory / "prompt").write_bytes("hello".encode(encoding))
    assert main(["generate", "model", "--file", "prompt"]) == 2
    assert capsys.readouterr().err.startswith(
        f"moe: prompt, line 1: {cause}; if the file is text but not UTF-8, set --encoding"
    )


@pytest.mark.parametrize(
    ("command", "variables", "plugin", "expects_warning"),
    [
        ("eval", {}, "xla_rocm", True),
        ("eval", {"CUDA_VISIBLE_DEVICES": "1,2"}, "xla_rocm", True),
        ("eval", {}, "xla_cuda13", False),
        ("eval", {"CUDA_VISIBLE_DEVICES": ""}, "xla_rocm", False),
        ("eval", {"CUDA_VISIBLE_DEVICES": "-1"}, "xla_rocm", False),
        ("eval", {"JAX_PLATFORMS": "cpu"}, "xla_rocm", False),
        ("scoreboard", {}, "xla_rocm", False),
    ],
)
def test_unused_gpu_prints_install_hint(
    working_directory, monkeypatch, capsys, command, variables, plugin, expects_warning
):
    (working_directory / "jax_plugins").mkdir()
    for name in ("nvidiactl", f"jax_plugins/{plugin}.py"):
        (working_directory / name).touch()
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for module in ("importlib.metadata", "moe.data.readers", "moe.report.tables", "moe.sweeps.scoreboard"):
        importlib.import_module(module)  # before sys.path is replaced
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(working_directory)])
        patch.setattr(sys, "platform", "linux")
        assert main([command, "model", "nothing.txt"]) == 2
    *hints, _ = capsys.readouterr().err.splitlines()
    assert [bool(re.search(r"GPU is unused.*cuda13.*cuda12.*580", hint)) for hint in hints] == (
        [True] if expects_warning else []
    )


@pytest.mark.parametrize("callback_fails", [True, False])
def test_keyboard_interrupt_in_ctypes_callback_is_redelivered(working_directory, monkeypatch, capsys, callback_fails):
    def compile_kernels(_):
        ctypes.CFUNCTYPE(None)(lambda: signal.default_int_handler(signal.SIGINT, None))()
        for _ in range(0 if callback_fails else 500):
            time.sleep(0.01)
        raise RuntimeError("no compiled object yet")

    monkeypatch.setattr("moe.cli.evaluation._evaluate_model", compile_kernels)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start_time = time.monotonic()
    try:
        assert main(["eval", "model"]) == 130
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert capsys.readouterr().err == "moe: interrupted\n" and time.monotonic() - start_time < 5


def test_compilation_cache_replaces_truncated_entry(tmp_path, monkeypatch):
    code = (
        "import resource as r; from moe.cli.environment import enable_compilation_cache\n"
        "with enable_compilation_cache():\n"
        "    import jax\n"
        "    jax.devices(); soft, hard = r.getrlimit(r.RLIMIT_FSIZE)\n"
        "    for limit in 100, soft:\n"
        "        r.setrlimit(r.RLIMIT_FSIZE, (limit, hard)); jax.clear_caches(); jax.lax.sin(1.0); jax.lax.cos(1.0)\n"
    )
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    result = subprocess.run([sys.executable, "-Bc", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stderr.count("File too large") == 1 and "Warning" not in result.stderr
    assert min(path.stat().st_size for path in tmp_path.glob("compiled/*")) > 100


def test_run_help_names_every_size(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    help_text = capsys.readouterr().out
    assert [size for size in SIZES if size not in help_text] == []
