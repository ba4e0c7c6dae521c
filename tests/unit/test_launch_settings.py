"""What a launcher's variables and a DeepSpeed file make of the config."""

import json
import os
from pathlib import Path

import pytest
import torch

import trainer
from trainer import UserError, load_config
from trainer.backend.zero.setup import deepspeed_settings, load_deepspeed
from trainer.config import flattened
from trainer.config.plan import make_plan
from trainer.distributed.launch.placement import Placement, first_slurm_host, placement
from trainer.distributed.launch.settings import follow_launcher
from trainer.distributed.rendezvous import address
from trainer.optim import learning_rate

TWO = {"RANK": "0", "WORLD_SIZE": "2"}
DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true"}
FSDP = {"ACCELERATE_USE_FSDP": "true"}
SRUN = {"SLURM_PROCID": "4", "SLURM_STEP_NUM_TASKS": "5", "SLURM_LOCALID": "0", "SLURM_NODEID": "2"}
SRUN |= {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_STEP_NODELIST": "gpu-[07-08,12]", "SLURM_JOB_ID": "31"}
MPI = {
    f"OMPI_COMM_WORLD_{key}": value
    for key, value in zip(("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"), "3412", strict=True)
}


@pytest.fixture
def launched(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", os.environ | variables)


def with_file(content, *layers):
    Path("ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return follow_launcher(layers, "backend.deepspeed_config=ds.json")


def test_accelerates_inductor_is_the_trainers_own_compile(launched):
    launched({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR", "ACCELERATE_DYNAMO_MODE": "default"})
    assert chosen(follow_launcher()) == {"backend.compile": True}


def chosen(config):
    defaults = flattened(load_config())
    return {key: value for key, value in flattened(config).items() if value != defaults[key]}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, Placement(4, 5, 0, 1, "srun")),
        (SRUN | {"PMI_RANK": "4", "PMI_SIZE": "5"}, Placement(4, 5, 0, 1, "srun")),
        (SRUN | MPI, Placement(3, 4, 1, 2, "mpirun")),
        (SRUN | TWO, Placement(0, 2, 0, 1, "torchrun")),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, Placement()),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}, Placement()),
    ],
)
def test_the_innermost_launcher_places_the_process(launched, variables, expected):
    launched(variables)
    assert placement() == expected


def test_slurm_tasks_meet_on_the_first_node_at_a_port_of_their_job(launched):
    assert [first_slurm_host(hosts) for hosts in ("a,b", "r[1-2]n[03,5],x", "solo")] == ["a", "r1n03", "solo"]
    launched(SRUN)
    host, port = address(placement())
    launched({"SLURM_PROCID": "0", "SLURM_NODEID": "0"})
    assert address(placement()) == (host, port) and host == "gpu-07"
    launched({"SLURM_JOB_ID": "32"})
    assert address(placement())[1] != port
    launched(MPI)
    with pytest.raises(UserError, match="-x MASTER_ADDR=HOST"):
        address(placement())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (DEEPSPEED, {"backend.strategy": "zero2"}),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"}, {"backend.strategy": "ddp"}),
        (DEEPSPEED | {"ACCELERATE_GRADIENT_CLIPPING": "0.5"}, {"backend.strategy": "zero2", "optim.clip_norm": 0.5}),
        (TWO | {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, {"train.micro_batch_size": 32}),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "auto", "ACCELERATE_MIXED_PRECISION": "no"}, {}),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, {"backend.precision": "bf16"}),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "FULL_SHARD"}, {"backend.strategy": "fsdp"}),
        (FSDP | {"FSDP_RESHARD_AFTER_FORWARD": "false"}, {"backend.strategy": "fsdp", "backend.keep_gathered": True}),
    ],
)
def test_the_launchers_settings_fill_the_config(launched, variables, expected):
    launched(variables)
    assert chosen(follow_launcher()) == expected


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        (TWO, ["backend.processes=4"], r"is 4 \(the command line\), but the launcher started 2"),
        (
            {"ACCELERATE_MIXED_PRECISION": "bf16"},
            ["backend/fp16"],
            r"fp16.yaml\), but `accelerate launch` asks for bf16",
        ),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, [], "fp8"),
        (FSDP, ["backend/zero3"], "is zero3 .* asks for fsdp"),
        (TWO | FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, [], "asks FSDP to offload"),
        (TWO | {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, ["digits"], "is 64 .*digits.yaml.* asks for 128"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, [], "each would train alone"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, [], "rank 2 of 2"),
        ({"RANK": "$(INDEX)", "WORLD_SIZE": "2"}, [], "RANK is .*whole number"),
        ({}, ["backend.offload_optimizer=true"], "Offload needs ZeRO"),
    ],
)
def test_a_launch_that_contradicts_the_config_is_refused(launched, variables, overrides, message):
    launched(variables)
    with pytest.raises(UserError, match=message):
        follow_launcher(overrides)


def test_a_slurm_job_that_forgot_srun_is_told(launched, messages):
    launched({"SLURM_NTASKS": "4"})
    follow_launcher("digits")
    assert "4 tasks, and only this one was started" in messages.text


ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "steps_per_print": 2000,
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"), "auto"),
    "train_micro_batch_size_per_gpu": "auto",
}


def test_auto_values_come_from_the_config_and_idle_keys_are_named(messages):
    own = ["optim.name=adamw", "optim.lr=0.02", "optim.clip_norm=3", "train.batch_size=48", "backend/bf16"]
    config = with_file(ALL_AUTO, *own)
    by_hand = ["backend/zero3", "backend.offload_optimizer=true", "backend.zero_options.sub_group_size=1000000000"]
    assert config == load_config(own, by_hand, "schedule.name=constant")
    assert "fp16.loss_scale" in messages.text and "steps_per_print" in messages.text
    assert (
        deepspeed_settings(config, 3, "bf16", torch.device("cpu"), 8, 1, 1, 1)["zero_optimization"]["sub_group_size"]
        == 10**9
    )


@pytest.mark.parametrize("given", [(96, 8, 6), (96, 8, None), (96, None, 6), (None, 8, 6), (None, 48, None)])
def test_batch_sizes_come_out_as_deepspeed_derives_them(launched, given):
    load_deepspeed(torch.device("cpu"))
    from deepspeed.runtime.config import DeepSpeedConfig

    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    content = {name: value for name, value in zip(names, given, strict=True) if value}
    theirs = DeepSpeedConfig({"train_batch_size": 1})
    vars(theirs).update(zip(names, given, strict=True), world_size=2)
    theirs._configure_train_batch_size()
    launched(TWO)
    ours = with_file(content).train
    assert (ours.batch_size, ours.micro_batch_size) == (theirs.train_batch_size, theirs.train_micro_batch_size_per_gpu)


@pytest.mark.parametrize("warmup", ["log", "linear"])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.01, "warmup_max_lr": 0.3}),
        ("WarmupDecayLR", {"warmup_max_lr": 0.3, "total_num_steps": 17}),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.2, "total_num_steps": 17}),
    ],
)
def test_the_lr_follows_deepspeeds_own_scheduler(kind, params, warmup):
    load_deepspeed(torch.device("cpu"))
    from deepspeed.runtime import lr_schedules

    params = params | {"warmup_num_steps": 5, "warmup_type": warmup}
    content = {"optimizer": {"type": "SGD", "params": {"lr": 0.3}}, "scheduler": {"type": kind, "params": params}}
    config = with_file(content, "train.steps=20")
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    scheduler, theirs = getattr(lr_schedules, kind)(optimizer, **params), []
    for _ in range(20):  # as its engine does: the update, then the scheduler
        theirs.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    ours = [learning_rate(config, make_plan(config, 1000, 1), step) for step in range(20)]
    first = kind == "WarmupCosineLR"  # which takes its very first step at a rate of 0
    assert ours[first:] == pytest.approx(theirs[first:]) and config.optim.momentum == 0


@pytest.mark.parametrize(
    ("content", "layers", "message"),
    [
        ({"train_batch_size": 32}, ["digits"], r"is 64 \(.*digits.yaml\), but train_batch_size in ds.json asks for 32"),
        ({"zero_optimization": {"stage": 2}}, ["backend/zero3"], "zero3.yaml.*stage in ds.json asks for zero2"),
        ({"gradient_clipping": 0}, ["optim.clip_norm=1"], "the command line.*gradient_clipping in ds.json"),
        ({"optimizer": {"type": "Adam"}}, ["optim.momentum=0.5"], "momentum is 0.5.*asks for optim.name=adamw"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, [], "fp16.enabled in ds.json.*bf16.enabled in"),
        ({"train_batch_size": 30, "gradient_accumulation_steps": 4}, [], "does not divide"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, [], "offload to nvme"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, [], "zero_quantized_weights, which is not supported"),
        ({"train_batchsize": 8}, [], "Did you mean train_batch_size"),
        ({"train_batch_size": "32"}, [], "should be a whole number"),
        ({"train_batch_size": -1}, [], r"train_batch_size in ds.json\) is -1"),
        ({"scheduler": {"type": "OneCycle"}}, [], "set schedule.name"),
        ('{"train_batch_size": 8,\n"train_batch_size": 9}', [], "train_batch_size twice"),
        ('{"fp16": {', [], "not valid JSON"),
        ("[]", [], "one JSON object"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(content, layers, message):
    with pytest.raises(UserError, match=message):
        with_file(content, *layers)


def test_a_file_may_have_comments_and_a_config_object_yields_its_defaults():
    assert with_file('{\n// ours\n"train_batch_size": 8,\n}', trainer.Config()).train.batch_size == 8


def test_the_short_names_of_stage_3_are_those_of_deepspeed():
    short = {"prefetch_bucket_size": 5, "param_persistence_threshold": 6, "max_live_parameters": 7}
    config = with_file({"zero_optimization": {"stage": 3, "max_reuse_distance": 8, **short}})
    load_deepspeed(torch.device("cpu"))
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    assert DeepSpeedZeroConfig(**config.backend.zero_options) == DeepSpeedZeroConfig(max_reuse_distance=8, **short)


def test_bias_correction_is_kept_or_refused():
    assert with_file({"optimizer": {"type": "Adam", "params": {"bias_correction": True}}}).optim.name == "adamw"
    with pytest.raises(UserError, match="bias_correction off"):
        with_file({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}})


def test_an_optimizer_without_a_scheduler_keeps_its_learning_rate():
    file = {"optimizer": {"type": "Adam", "params": {"lr": 0.01}}}
    assert with_file(file).schedule.name == "constant"
    assert with_file(file, "schedule.name=cosine").schedule.name == with_file({}).schedule.name == "cosine"


def test_a_script_is_given_its_deepspeed_file_on_its_command_line(monkeypatch):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    monkeypatch.setattr("sys.argv", ["train.py", "--local_rank=0", "--deepspeed", "--deepspeed_config", "ds.json"])
    with pytest.raises(UserError, match=r"ddp.*stage in ds\.json asks for zero2"):
        trainer.fit("digits", "backend.strategy=ddp")


def test_hybrid_sharding_on_one_node_is_full_sharding(launched):
    launched(TWO | FSDP | {"LOCAL_WORLD_SIZE": "2", "FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"})
    assert chosen(follow_launcher()) == {"backend.strategy": "fsdp"}


def test_hybrid_sharding_is_within_each_node(launched):
    nodes = {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "FSDP_ACTIVATION_CHECKPOINTING": "true"}
    launched(nodes | FSDP | {"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"})
    expected = {"strategy": "fsdp", "shard_size": 4, "activation_checkpointing": True}
    assert chosen(follow_launcher()) == {f"backend.{key}": value for key, value in expected.items()}
