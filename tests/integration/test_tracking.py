"""Weights & Biases, with its real client. Online runs go to a port of this test's own on loopback."""

import json
import socket
from pathlib import Path

import psutil
import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from support.processes import faulty_config, started, wait_until
from support.runs import BIN, ROOT, answer, command, rows, succeed, summary
from support.wandb_files import read_offline_run, wandb_service
from trainer import UserError, load_config
from trainer.config.schema import WandbConfig
from trainer.tracking.wandb_tracker import wandb_mode

RUN = ["train", "digits", "train.steps=30", "log.every_steps=10", "run.dir=run"]
KEY = "0" * 40


def online(address, home, **more):
    return {"WANDB_MODE": "", "WANDB_BASE_URL": address, "HOME": str(home), "NETRC": str(home / "netrc")} | more


def the_offline_run(folder):
    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    run = read_offline_run(path)
    assert "val/confusion_table.path" in run["history"].pop()  # it has a row of its own, at the end
    return run


def test_two_processes_log_one_offline_run_with_config_metrics_and_summary(tmp_path):
    succeed(*RUN, "backend/zero2", "backend.processes=2", "log.wandb.mode=offline", "log.wandb.project=trial")
    run = the_offline_run(tmp_path / "run")
    assert (run["project"], run["name"], run["exit_code"]) == ("trial", "run", 0)
    assert (run["config"]["optim"]["lr"], run["config"]["backend"]["strategy"]) == (0.05, "zero2")
    assert [row["step"] for row in run["history"]] == [10, 20, 22, 30]
    for logged, written in zip(run["history"], rows("run"), strict=True):
        del written["time"]
        assert {key: logged[key] for key in written} == written
    assert {key: run["summary"][key] for key in summary("run")} == summary("run")


@pytest.mark.slow
def test_a_named_project_logs_online(tmp_path):
    with wandb_service() as (address, received):
        done = succeed(
            *RUN, "log.wandb.project=trial", "backend.processes=2", env=online(address, tmp_path, WANDB_API_KEY=KEY)
        )
    assert "offline" not in done.stderr
    assert [project for project, _ in received["runs"]] == ["trial"]
    assert [row["train/loss"] for row in received["history"]] == [row["train/loss"] for row in rows("run")]


def test_with_no_login_it_trains_and_logs_offline(tmp_path):
    with wandb_service() as (address, received):
        done = succeed(*RUN, "log.wandb.project=trial", env=online(address, tmp_path))
    assert "there is no login" in done.stderr and "wandb sync run/wandb" in done.stderr
    assert not received["runs"]
    assert len(the_offline_run(tmp_path / "run")["history"]) == 4


@pytest.mark.slow
def test_with_no_network_it_trains_and_logs_offline(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = online(f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path, WANDB_API_KEY=KEY)
        done = succeed(*RUN, "log.wandb.project=trial", "log.wandb.timeout_seconds=2", env=env, timeout=90)
    assert "W&B logs offline" in done.stderr
    assert len(the_offline_run(tmp_path / "run")["history"]) == 4


@pytest.mark.parametrize(
    ("settings", "variable", "mode"),
    [
        ({}, "", "offline"),
        ({"project": "p"}, "", "online"),
        ({"project": "p"}, "disabled", "disabled"),
        ({}, "online", "online"),
        ({"mode": "offline"}, "online", "offline"),
    ],
)
def test_the_mode(monkeypatch, settings, variable, mode):
    monkeypatch.setenv("WANDB_MODE", variable)
    assert wandb_mode(WandbConfig(**settings)) == mode


def test_a_wrong_mode_variable_is_refused(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "of")
    with pytest.raises(UserError, match="WANDB_MODE is of"):
        wandb_mode(WandbConfig())


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_wandb_run(tmp_path):
    with wandb_service() as (address, received):
        for steps in (10, 30):
            succeed(
                *RUN,
                "log.wandb.project=trial",
                f"train.steps={steps}",
                env=online(address, tmp_path, WANDB_API_KEY=KEY),
            )
    assert received["runs"] == {("trial", json.loads((tmp_path / "run/run.json").read_text())["wandb_id"])}
    assert [row["step"] for row in received["history"]] == [10, 20, 22, 30]


def test_a_run_outlives_the_wandb_process(pictures):
    with started(faulty_config(pictures), "log.wandb.mode=offline", env={"FAULT": "0:7:pause"}) as process:
        wait_until(Path("paused").exists)
        [client] = [child for child in psutil.Process(process.pid).children() if "wandb" in child.name()]
        client.kill()
        Path("paused").unlink()
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 0 and "W&B logging has stopped" in errors, errors
    assert rows("run")[-1]["step"] == 20


def offline_runs(folder):
    return [read_offline_run(path) for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))]


def test_a_resumed_offline_run_adds_to_its_history_and_logs_no_step_twice(pictures):
    config = [faulty_config(pictures), "log.wandb.mode=offline", "log.every_steps=1", "checkpoint.every_steps=6"]
    assert command("train", *config, env={"FAULT": "0:10:raise"}).returncode == 1
    assert command("train", *config, env={"FAULT": "0:8:SIGTERM"}).returncode == 75
    succeed("train", *config)
    runs = offline_runs("run")
    assert len({run["id"] for run in runs}) == 1 and all(run["resumes"] for run in runs)
    assert [row["step"] for run in runs for row in run["history"] if "lr" in row] == list(range(1, 21))
    assert [run.get("preempted", False) for run in runs] == [False, True, False]


@pytest.mark.parametrize("word", ["offline", "disabled"])
def test_what_the_wandb_command_has_set_is_followed(word, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    succeed(word, script=BIN / "wandb")
    assert wandb_mode(WandbConfig(project="trial")) == word
    assert wandb_mode(WandbConfig(mode="online")) == "online"


def test_a_run_that_the_user_opened_is_logged_to_and_left_open():
    Path("own.py").write_text(
        "import trainer, wandb\n"
        "run = wandb.init()\n"
        "trainer.fit('digits', 'train.steps=2', 'log.report=false')\n"
        "wandb.log({'afterwards': 1})\n"
        "run.finish()\n"
    )
    succeed(script="own.py", env={"WANDB_MODE": "offline"})
    [run] = offline_runs(".")
    assert run["history"][0]["step"] == 2 and run["history"][-1]["afterwards"] == 1


def test_each_trial_of_the_shipped_sweep_has_its_own_folder(monkeypatch):
    sweep = yaml.safe_load((ROOT / "launch/sweep.yaml").read_text())
    drawn = {key: space.get("values", [0.01])[-1] for key, space in sweep["parameters"].items()}
    drawn |= {"train.steps": 2, "optim.clip_norm": None, "optim.nesterov": True, "seed": 3, "log": {"report": False}}
    words = [
        *sweep["command"][1:-1],
        *create_sweep_command_args({"args": {k: {"value": v} for k, v in drawn.items()}})["args"],
    ]
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    for trial in ("first", "second"):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        answer(*words)
        config = load_config(f"runs/sweep1/{trial}/config.yaml")
        assert (config.optim.lr, config.optim.clip_norm, config.seed, config.log.report) == (0.01, None, 3, False)
        assert sweep["metric"]["name"] in rows(f"runs/sweep1/{trial}")[-1]
