"""Signals, deaths, a full disk, NaN and a lack of memory, each brought upon real processes."""

import errno
import os
import re
import signal
from pathlib import Path

import pytest
import torch

import trainer
from support.nets import Net
from support.processes import as_separate_nodes, faulty_config, started, wait_until
from support.runs import BIN, command, config_for, difference, saved_steps, untimed_rows
from trainer import RunError, UserError
from trainer.storage import open_store
from trainer.storage.lock import locked

TWO = "backend.processes=2"
LONGER = ["train.steps=40", "checkpoint.best=null"]


@pytest.fixture
def config(pictures):
    return Path(faulty_config(pictures)).resolve()


def resumes_to_the_unbroken_run(*settings, folder="run"):
    trainer.fit(*settings, f"run.dir={folder}")
    unbroken = trainer.fit(*settings, "run.dir=unbroken").dir
    assert untimed_rows(folder) == [pytest.approx(row, abs=1e-5) for row in untimed_rows(unbroken)]
    return difference(folder, unbroken) < 1e-5


@pytest.mark.slow
def test_a_signal_to_any_one_process_stops_all_at_one_step_and_nodes_share_no_disk(config):
    stops = []
    for fault, layout in (("1:3:SIGTERM", "zero3"), ("0:3:SIGINT", "ddp"), ("1:3:SIGUSR1", "zero2")):
        statuses, errors = as_separate_nodes(config, *LONGER, f"backend/{layout}", env={"FAULT": fault})
        assert statuses == [75, 75] and "Traceback" not in "".join(errors), errors
        stops.append(int(re.search(r"Stopped at step (\d+) of 40, which is saved", errors[0])[1]))
        assert saved_steps("node0/run") == stops
    assert not list(Path("node1").iterdir())
    assert resumes_to_the_unbroken_run(config, *LONGER, folder="node0/run")


@pytest.mark.slow
@pytest.mark.parametrize("whole_group", [False, True], ids=["the command", "every process and loader worker"])
def test_a_signal_to_the_command_stops_the_processes_that_it_started(config, whole_group):
    streaming = [TWO, "data.workers=1", "data.resident_mb=0"]
    with started(config, *LONGER, *streaming, env={"FAULT": "0:3:pause"}, start_new_session=True) as process:
        wait_until(Path("paused").exists)
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGTERM)
        while "SIGTERM: saving" not in process.stderr.readline():
            assert process.poll() is None
        Path("paused").unlink()
        output, errors = process.communicate(timeout=90)
    assert (process.returncode, output) == (75, ""), errors
    assert resumes_to_the_unbroken_run(config, *LONGER)


def test_fit_raises_stopped_and_gives_the_signals_back(config, monkeypatch):
    before = signal.getsignal(signal.SIGUSR1)
    with monkeypatch.context() as patch, pytest.raises(trainer.Stopped) as stop:
        patch.setenv("FAULT", "0:3:SIGUSR1")
        trainer.fit(config)
    assert (stop.value.code, stop.value.step, saved_steps("run")) == (75, 3, [3])
    assert signal.getsignal(signal.SIGUSR1) == before
    assert difference(trainer.fit(config).dir, trainer.fit(config, "run.dir=unbroken").dir) == 0


def test_a_second_ctrl_c_quits_without_saving(pictures, monkeypatch):
    monkeypatch.setattr("trainer.utils.signals._ECHO_SECONDS", 0)
    model = Net()
    model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT) if torch.is_grad_enabled() else None)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(config_for(pictures), "run.dir=run", model=model)
    assert saved_steps("run") == []


def test_the_error_of_the_process_that_raised_is_the_one_shown(config):
    done = command("train", config, "backend/zero3", TWO, env={"FAULT": "1:3:raise"}, timeout=90)
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    assert "Process 1 failed" in done.stderr and done.stderr.endswith("ZeroDivisionError: the model's own fault\n")


@pytest.mark.parametrize(("fault", "status"), [("1:3:raise", 1), ("1:3:SIGKILL", -signal.SIGKILL)])
def test_with_no_launcher_a_failure_ends_the_others_too(config, fault, status):
    statuses, (survivor, failed) = as_separate_nodes(config, env={"FAULT": fault})
    assert statuses == [1, status]
    assert "error: Another process of this run has ended" in survivor and "Traceback" not in survivor
    assert ("the model's own fault" in failed) == (status == 1)


def test_two_live_runs_cannot_share_a_folder_and_a_kill_frees_it(config):
    with started(config, "checkpoint.every_steps=2", env={"FAULT": "0:7:pause"}) as process:
        wait_until(Path("paused").exists)
        with pytest.raises(UserError, match="Another run is using run"):
            trainer.fit(config)
        process.kill()
    assert saved_steps("run") and resumes_to_the_unbroken_run(config)


def test_a_file_system_without_locks_gets_a_lease(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", unsupported)
    store = open_store("run", 0)
    with locked(store, 0.6), pytest.raises(UserError, match="Another run"), locked(store, 30):
        pass
    assert not Path("run/.lease").exists()


@pytest.mark.slow
def test_a_save_that_the_disk_refuses_ends_every_process_and_leaves_the_earlier_ones_whole(config):
    settings = [config, "checkpoint.every_steps=4", "checkpoint.best=null", "model.args.hidden=200"]
    settings += ["eval.every_steps=4"]
    trainer.fit(settings, "train.steps=4", "schedule.name=constant")
    done = command("train", *settings, "schedule.name=constant", "backend/zero2", TWO, env={"FAULT": "0:2:quota"})
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(
        r"error: Step 8 was not saved\. Cannot write run/checkpoints/\S+: File too large\. Free", done.stderr
    )
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000004"]
    assert resumes_to_the_unbroken_run(*settings, "schedule.name=constant")


@pytest.mark.slow
def test_a_disk_that_is_really_full(config):
    private_mounts = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    Path("disk").mkdir()
    mount = "mount -t tmpfs -o size=1400k tmpfs disk"
    if not Path("/usr/bin/unshare").exists() or command(mount, program=private_mounts).returncode:
        pytest.skip("this system does not let a user mount a small file system")
    settings = [config, "checkpoint.every_steps=4", "checkpoint.best=null", "model.args.hidden=1300"]
    script = f'{mount}; "$@"; status=$?; cp -r disk/run run; exit $status'
    done = command(script, "sh", BIN / "trainer", "train", *settings, "run.dir=disk/run", program=private_mounts)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"error: Step 12 was not saved\. .*No space left on device\. Free some space", done.stderr)
    assert saved_steps("run") == [4, 8] and resumes_to_the_unbroken_run(*settings)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_a_loss_that_is_not_finite_on_one_process_is_named_and_never_saved(config, layout):
    settings = [
        config,
        "checkpoint.every_steps=1",
        "checkpoint.keep=99",
        "log.every_steps=100",
        "train.max_bad_steps=0",
    ]
    done = command("train", *settings, f"backend/{layout}", TWO, env={"FAULT": "1:4:nan"})
    assert done.returncode == 1 and re.search(r"error: The loss.* not finite at step 4\.", done.stderr)
    assert saved_steps("run") == [1, 2, 3] and not Path("run/model.safetensors").exists()


def test_weights_that_the_last_step_ruined_are_never_saved(pictures):
    model = Net()
    model.head[0].bias.register_hook(lambda gradient: gradient * 1e18)
    with pytest.raises(RunError, match=r"head\.0\.bias is not finite at step 1"):
        trainer.fit(config_for(pictures), "train.steps=1", "optim.lr=1e30", "run.dir=run", model=model)
    assert saved_steps("run") == [] and not Path("run/model.safetensors").exists()


def test_running_out_of_memory_names_the_setting_to_lower(config):
    done = command("train", config, TWO, env={"FAULT": "1:2:memory"})
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "error: Out of memory. Lower train.micro_batch_size (now 4)." in done.stderr


def test_running_out_of_memory_in_an_evaluation_names_its_own_setting(pictures):
    def greedy(logits, labels):
        return torch.empty(1 << 60 if len(labels) > 4 else 1, dtype=torch.uint8).sum()

    with pytest.raises(RunError, match=r"Out of memory\. Lower eval\.batch_size \(now 20\)"):
        trainer.fit(config_for(pictures), "eval.batch_size=20", metrics={"greedy": greedy})
