"""The step alone, with every fast setting, on one batch that is already on the device."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from contenders.peers import uses_bf16
from contenders.work import CLASSES, MOMENTUM, RATE, Marks, Work, build, device
from trainer import Config
from trainer.backend.allocator import keeping_freed_tensors
from trainer.backend.zero.setup import deepspeed_settings, load_deepspeed


def _steps(work: Work, model: Any, finish: Callable[[torch.Tensor], None], autocast: bool = True) -> list[float]:
    where, marks, count = device(), Marks(work), work.batch // int(os.environ.get("WORLD_SIZE", 1))
    images = torch.randn(count, work.channels, work.size, work.size, device=where)
    images, labels = images.to(memory_format=torch.channels_last), torch.randint(CLASSES, (count,), device=where)
    torch.backends.cudnn.benchmark = True
    with keeping_freed_tensors():
        for _ in range(work.steps):
            with torch.autocast(where.type, torch.bfloat16, enabled=autocast and uses_bf16(work)):
                loss = functional.cross_entropy(model(images).float(), labels)
            finish(loss)
            marks.after_step()
    return list(marks)


def _with_torch(work: Work, wrap: Callable[[nn.Module], nn.Module]) -> list[float]:
    model = wrap(build(work.model).to(device(), memory_format=torch.channels_last))
    # With a rate, it would learn its one batch by heart, and the gradients would become slow denormals.
    optimizer = torch.optim.SGD(model.parameters(), 0.0, MOMENTUM, fused=True)

    def finish(loss: torch.Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _steps(work, model, finish)


def ceiling(work: Work) -> list[float]:
    return _with_torch(work, lambda model: model)


def _join() -> None:
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")


def bare_ddp(work: Work) -> list[float]:
    _join()
    return _with_torch(work, partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True))


def bare_zero2(work: Work) -> list[float]:
    _join()
    load_deepspeed(device())
    import deepspeed

    model = build(work.model).to(device())
    size = sum(parameter.numel() for parameter in model.parameters())
    own = deepspeed_settings(Config(), 2, "fp32", device(), 1, 1, size, size)  # its defaults suit far larger models
    settings = {
        "train_batch_size": work.batch,
        "gradient_clipping": 0.0,
        "zero_optimization": own["zero_optimization"],
        "timers": own["timers"],
        "zero_allow_untested_optimizer": True,
        "torch_autocast": {"enabled": uses_bf16(work), "dtype": "bfloat16", "lower_precision_safe_modules": []},
    }
    optimizer = torch.optim.SGD(model.parameters(), RATE / 1000, MOMENTUM, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    def finish(loss: torch.Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return _steps(work, engine, finish, autocast=False)
