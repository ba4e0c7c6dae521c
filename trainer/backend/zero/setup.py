"""Loading DeepSpeed, and its settings made from the config."""

import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainer.backend.gloo import gather_in_place, reduce_scatter_in_place
from trainer.config import Config
from trainer.errors import UserError
from trainer.models.placeholders import recipe_of
from trainer.utils.imports import without_collecting
from trainer.utils.patching import replaced

_LEAST_BUCKET, _MOST_BUCKET, _MOST_BUCKET_ON_A_CPU = 1 << 20, 50_000_000, 1 << 21


def load_deepspeed(device: torch.device) -> None:
    if importlib.util.find_spec("deepspeed") is None:
        raise UserError("ZeRO needs DeepSpeed, which is installed on Linux only. Use backend.strategy=ddp.")
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    # Its logger binds stdout at import, and stdout is for results.
    with redirect_stdout(sys.stderr), without_collecting():
        import deepspeed

    if (found := deepspeed.get_accelerator().device_name()) != device.type:
        raise UserError(
            f"DeepSpeed was loaded for {found}, and this run is on {device.type}. Set DS_ACCELERATOR to that."
        )
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its own calls
    # Or it spends half a minute compiling an op that training does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def limit_waits(timeout: timedelta) -> None:
    """DeepSpeed makes a group of its own, which would wait half an hour for a lost node."""
    from deepspeed.utils import groups

    if groups._WORLD_GROUP is None:
        groups._WORLD_GROUP = dist.new_group(timeout=timeout)


@contextmanager
def overriding_deepspeed(precision: str, judge: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """`judge` is given the norm of each step's gradient, before the update."""
    from deepspeed.runtime import engine
    from deepspeed.runtime.comm import coalesced_collectives
    from deepspeed.runtime.zero import partition_parameters, stage3, stage_1_and_2

    def judged(*arguments: Any, **named: Any) -> torch.Tensor:
        judge(norm := combine(*arguments, **named))
        return norm

    combine = stage3.combine_grad_norm_groups
    with ExitStack() as stack:
        for stage in (stage_1_and_2, stage3):
            stack.enter_context(replaced(stage, "combine_grad_norm_groups", judged))
        # For stage 1 with bf16 weights, it would take an optimizer whose partitions lie otherwise.
        choice = engine.DeepSpeedEngine, "_do_optimizer_sanity_check", lambda *_: engine.ZERO_OPTIMIZATION
        stack.enter_context(replaced(*choice))
        # It would wait for the device at each step, to skip one that is not finite. The guard sees to that.
        for stage in (stage_1_and_2, stage3) if precision != "fp16" else ():
            stack.enter_context(replaced(stage, "is_invalid_grad_norm", lambda _: False))
        # Its hook for a module that is gathered whole misses outputs in a dict. Each parameter's own hook does not.
        stack.enter_context(replaced(stage3, "z3_leaf_parameter", lambda _: False))
        if dist.get_backend() == "gloo":
            stack.enter_context(replaced(stage_1_and_2, "all_gather_dp_groups", _broadcast_partitions))
            stack.enter_context(replaced(partition_parameters, "_dist_allgather_fn", _gather))
            stack.enter_context(replaced(coalesced_collectives, "_torch_reduce_scatter_fn", _reduce_scatter))
        yield


def _gather(input_tensor: torch.Tensor, output_tensor: torch.Tensor, group: Any = None) -> Any:
    return gather_in_place(output_tensor.detach(), input_tensor.detach(), group, async_op=True)


def _reduce_scatter(input_tensor: torch.Tensor, output_tensor: torch.Tensor, group: Any = None) -> None:
    reduce_scatter_in_place(output_tensor, input_tensor, group=group)


def _broadcast_partitions(partitioned_param_groups: list[list[torch.Tensor]], **_rest: Any) -> None:
    """Gloo's all-gather would make a second copy of all the weights."""
    sent = [(rank, part) for group in partitioned_param_groups for rank, part in enumerate(group)]
    for work in filter(None, [dist.broadcast(part, rank, async_op=True) for rank, part in sent]):
        work.wait()


def gather_whole(modules: Iterable[nn.Module]) -> None:
    """Has ZeRO-3 gather all of each module's weights when it is called, and not those of each layer in turn."""
    from deepspeed.utils import set_z3_leaf_module

    for module in modules:
        set_z3_leaf_module(module, True)


def partition(model: nn.Module, settings: dict[str, Any], device: torch.device) -> None:
    """Shards one parameter at a time, from the first process. The engine would first put them all on each device."""
    from deepspeed import comm
    from deepspeed.runtime.zero import Init

    halves, unread = "bf16" in settings, {one for one in model.parameters() if recipe_of(one)}

    class FromPlaceholders(Init):
        def _zero_init_param(self, parameter: nn.Parameter) -> None:
            parameter.data = parameter.data.contiguous().to(torch.bfloat16 if halves else parameter.dtype)
            with replaced(comm, "broadcast", lambda *_: None) if parameter in unread else nullcontext():
                super()._zero_init_param(parameter)

    FromPlaceholders(module=model, config_dict_or_path=settings, dtype=torch.bfloat16 if halves else torch.float32)
    # The engine does not move a model that is partitioned already.
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = buffer.to(device)


def deepspeed_settings(
    config: Config,
    stage: int,
    precision: str,
    device: torch.device,
    micro_batch: int,
    accumulation_steps: int,
    size: int,
    trained: int,
) -> dict[str, Any]:
    """`size` counts all the model's values, and `trained` those that have gradients."""
    # DeepSpeed's defaults suit billions of parameters: a 2 GB bucket, and a smaller model stays gathered whole.
    # Where nothing overlaps with the traffic, as on a CPU, larger buckets would only take memory.
    parts, most = (32, _MOST_BUCKET_ON_A_CPU) if stage == 3 and device.type == "cpu" else (8, _MOST_BUCKET)
    bucket, ahead = (min(max(count // parts, _LEAST_BUCKET), most) for count in (trained, size))
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket}
    if stage == 3:
        zero["overlap_comm"] = device.type == "cuda"  # in the other stages it makes a backward pass wait for the device
        zero["sub_group_size"] = bucket  # an update copies the gradients of so many values at a time
        zero |= {f"stage3_{key}": ahead for key in ("prefetch_bucket_size", "max_reuse_distance")}
        zero["stage3_max_live_parameters"] = 2 * ahead
    else:
        zero["reduce_scatter"] = False  # it all-reduces the bucket either way, and this spares two copies of it
    zero.update(config.backend.zero_options.items())
    offload = {"device": "cpu", "pin_memory": True}
    if config.backend.offload_optimizer:
        zero["offload_optimizer"] = offload
    if config.backend.offload_params:
        zero["offload_param"] = dict(offload)
    settings = {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulation_steps,
        "gradient_clipping": config.optim.clip_norm or 0.0,  # left out, it clips at 1
        "zero_force_ds_cpu_optimizer": False,  # or offload would swap in another optimizer
        "zero_optimization": zero,
        "communication_data_type": config.backend.reduce_dtype,
        "timers": {"throughput": {"enabled": False}},  # it waits for the device twice a step
    }
    if config.backend.param_dtype == "bf16":
        settings["bf16"] = {"enabled": True, "check_grad_overflow": False}
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    if precision != "fp32":
        # With modules listed, their gradients would travel in half precision whatever reduce_dtype says.
        dtype = {"bf16": "bfloat16", "fp16": "float16"}[precision]
        settings["torch_autocast"] = {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": []}
    return settings
