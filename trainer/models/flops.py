"""The arithmetic of a training pass, for model FLOP utilisation."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from trainer.models.placeholders import is_deferred
from trainer.models.probe import Trial
from trainer.utils import first_line, log


def input_size(inputs: Any) -> int:
    """Counts the values of the first tensor: pixels or tokens."""
    return next((leaf.numel() for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), 1)


def flops_per_input_value(trial: Trial) -> float | None:
    """Counts a forward and a backward pass without recomputation. It is by the value, as sizes change in a run."""
    try:
        return _count(trial) / input_size(trial.inputs)
    except (RuntimeError, AssertionError) as error:  # cuDNN's recurrent layers, for one, have no gradient in eval mode
        log.warning(
            f"The log has no FLOP utilisation, as the model's arithmetic cannot be counted: {first_line(error)}."
        )
        return None


def _count(trial: Trial) -> int:
    trained = [parameter for parameter in trial.model.parameters() if parameter.requires_grad]
    if is_deferred(trial.model):  # a backward pass costs a forward pass, and another for the weights that train
        trial.run(counter := FlopCounterMode(display=False), sdpa_kernel(SDPBackend.MATH))
        share = sum(map(Tensor.numel, trained)) / sum(map(Tensor.numel, trial.model.parameters()))
        return round(counter.get_total_flops() * (2 + share))
    # The CPU's fused attention is not counted.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), ExitStack() as hooks:
        for parameter in trained:  # a model that will be sharded may leave no room for its gradients
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)))
        outputs = tree_leaves(trial.run(grad=True))
        if sums := [leaf.sum() for leaf in outputs if isinstance(leaf, Tensor) and leaf.requires_grad]:
            sum(sums[1:], sums[0]).backward()
    return counter.get_total_flops()
