"""The choice of a GPU, on machines that are described to it."""

import pytest
import torch
import torch.distributed as dist

import trainer
from trainer.backend.hardware import peak_flops
from trainer.backend.torch_flags import tf32
from trainer.config.schema import BackendConfig
from trainer.distributed import device, world
from trainer.distributed.launch.placement import Placement
from trainer.errors import PeerLostError
from trainer.quantize.ranges import Ranges, grid, rounded_weight


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(gpus=0, card=True, driver=None, cuda="13.0"):
        (slot := tmp_path / "pci" / "0000:01").mkdir(parents=True)
        (slot / "vendor").write_text("0x10de\n" if card else "0x8086\n")
        (slot / "class").write_text("0x030200\n")
        if driver:
            (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Oct 29")
        monkeypatch.setattr(device, "PCI_DEVICES", slot.parent)
        monkeypatch.setattr(device, "DRIVER", tmp_path / "version")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return describe


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"driver": "535.216.03"}, "driver is 535.216, and this PyTorch's CUDA 13.0 needs 580"),
        ({"driver": "580.65.06"}, "Give a container --gpus all"),
        ({"driver": "580.65.06", "cuda": None}, "this build of PyTorch has no CUDA"),
        ({}, "no driver for it is loaded"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error_unless_the_cpu_is_asked_for(machine, facts, cause):
    machine(**facts)
    assert world.join(BackendConfig(device="cpu")).device.type == "cpu"
    for asked in ("auto", "cuda"):
        with pytest.raises(trainer.UserError, match=cause):
            world.join(BackendConfig(device=asked))


@pytest.mark.parametrize(("facts", "asked"), [({"card": False}, "auto"), ({}, "cpu")])
def test_a_cpu_run_that_is_no_surprise_gets_no_warning(machine, messages, facts, asked):
    machine(**facts)
    world.join(BackendConfig(device=asked))
    assert not messages.text


def test_idle_gpus_are_named(machine, messages):
    machine(gpus=8)
    device.warn_of_unused_gpus(BackendConfig(), Placement(), torch.device("cuda", 0))
    assert "uses 1 of the machine's 8 GPUs. Add backend/ddp" in messages.text


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (4, 3)])
def test_under_slurm_a_task_takes_its_own_gpu_whether_or_not_it_sees_the_others(machine, monkeypatch, visible, index):
    machine(gpus=visible)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    assert device.choose_device(BackendConfig(), Placement(3, 4, 3, 4, "srun")).index == index
    with pytest.raises(trainer.UserError, match="Processes 0 and 2 have the same GPU"):
        device.check_one_gpu_each(["a", "b", "a"])


def test_after_a_failure_the_group_is_not_waited_for(monkeypatch):
    calls = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("destroy"))
    monkeypatch.setattr(dist.distributed_c10d, "_abort_process_group", lambda: calls.append("abort"))
    monkeypatch.delattr("sys.last_value", raising=False)
    with pytest.raises(PeerLostError), world.explaining_lost_peers():
        raise dist.DistBackendError("NCCL error: remote process exited or there was a network error\nncclRemoteError")
    world._leave()
    with world.explaining_lost_peers():
        pass
    world._leave()
    assert calls == ["abort", "destroy"]


@pytest.mark.parametrize(
    ("asked", "precision", "allowed"), [("auto", "bf16", True), ("auto", "fp32", False), (True, "fp32", True)]
)
def test_tf32_is_set_for_both_kinds_of_product_and_put_back(asked, precision, allowed):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = flags()
    with tf32(asked, precision):
        assert flags() == (allowed, allowed)
    assert flags() == before


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA L4", 121), ("RTX A4000", 0)],
)
def test_a_gpus_peak_is_found_by_its_name(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert (peak_flops(BackendConfig(), torch.device("cuda")) or 0) == tflops * 1e12


def test_rounding_has_the_bits_of_torchs_own_operations():
    torch.manual_seed(0)
    values, ranges = torch.randn(64, 999, requires_grad=True), Ranges(1, trainer.load_config().quantize).eval()
    ranges.low.fill_(-1.7), ranges.high.fill_(0.9), ranges.steps.fill_(1)
    scale = values.detach().abs().amax(1) / 64
    pairs = [
        (ranges(values, 0), torch.fake_quantize_per_tensor_affine(values, *grid(ranges.low, ranges.high), 0, 255)),
        (
            rounded_weight(values),
            torch.fake_quantize_per_channel_affine(values, scale, torch.zeros(64).int(), 0, -64, 64),
        ),
    ]
    for ours, theirs in pairs:
        assert torch.equal(ours, theirs)
        assert torch.equal(*(torch.autograd.grad(each.square().sum(), values)[0] for each in (ours, theirs)))
