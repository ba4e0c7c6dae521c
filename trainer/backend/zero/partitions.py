"""Where each parameter lies in ZeRO's flat partitions. All reading of DeepSpeed's private layout is here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Partition:
    """The slice of one parameter's flattened values that this process updates."""

    flat: Tensor  # what the optimizer sees as one parameter
    offset: int  # within `flat`
    start: int  # within the parameter
    length: int

    def view(self, like_flat: Tensor) -> Tensor:
        return like_flat.detach().narrow(0, self.offset, self.length)


def flat_tensors(zero_optimizer: Any, stage: int) -> list[Tensor]:
    return zero_optimizer.fp32_partitioned_groups_flat if stage == 3 else zero_optimizer.single_partition_of_fp32_groups


def local_partitions(zero_optimizer: Any, parameters: Mapping[str, Any], stage: int, rank: int) -> dict[str, Partition]:
    flats, partitions = flat_tensors(zero_optimizer, stage), {}
    places = {} if stage == 3 else _places(zero_optimizer)
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            continue
        if stage == 3:
            group, offset, _ = zero_optimizer.grad_position[zero_optimizer.get_param_id(parameter)]
            start, length = _stage3_span(parameter, rank)
        else:
            group, place = places[parameter]
            place -= rank * len(flats[group])
            offset, start = max(place, 0), max(-place, 0)
            length = min(parameter.numel() - start, len(flats[group]) - offset)
        if length > 0:
            partitions[name] = Partition(flats[group], offset, start, length)
    return partitions


def _places(zero_optimizer: Any) -> dict[Tensor, tuple[int, int]]:
    """Returns each parameter's group and offset. DeepSpeed's own mapping is wrong under round_robin_gradients."""
    groups = zip(zero_optimizer.round_robin_bit16_groups, zero_optimizer.round_robin_bit16_offsets, strict=True)
    return {p: (number, offset) for number, group in enumerate(groups) for p, offset in zip(*group, strict=True)}


def local_shard(parameter: Any, stage: int, rank: int) -> tuple[int, Tensor]:
    """Returns the start and the values of this process's slice of a parameter, as the model has it."""
    if stage < 3:
        return 0, parameter.flatten()[: None if rank == 0 else 0]
    start, length = _stage3_span(parameter, rank)
    return start, parameter.ds_tensor[:length]


def _stage3_span(parameter: Any, rank: int) -> tuple[int, int]:
    """Stage 3 splits each parameter into equal slices, of which the last ones are partly or wholly padding."""
    padded = parameter.partition_numel()
    return rank * padded, max(0, min(padded, parameter.ds_numel - rank * padded))


def publish(zero_optimizer: Any, stage: int) -> None:
    """Gives the model the values of the flat tensors, as ZeRO does after its own step."""
    if stage < 3:
        zero_optimizer.update_lp_params()
        return
    zero_optimizer._partition_all_parameters()
    for group in range(len(zero_optimizer.fp16_groups)):
        zero_optimizer._reassign_or_swap_out_partitioned_parameters(group)
    if persistent := zero_optimizer.persistent_parameters:
        persistent[0].all_gather(persistent)


def drop_copies(zero_optimizer: Any, stage: int, rank: int) -> None:
    """ZeRO is made for half-precision weights, and keeps copies that fp32 ones on the device do not need."""
    if stage == 3:
        for master, own in zip(
            flat_tensors(zero_optimizer, 3), zero_optimizer.fp16_partitioned_groups_flat, strict=True
        ):
            if own is not None and (own.device, own.dtype) == (master.device, master.dtype):
                master.data = own.data
        return
    for master, partitions in zip(
        flat_tensors(zero_optimizer, stage), zero_optimizer.parallel_partitioned_bit16_groups, strict=True
    ):
        master.data = partitions[rank].data
    for parameter in (parameter for group in zero_optimizer.bit16_groups for parameter in group):
        if mapping := parameter._hp_mapping:
            mapping.hp_fragment = None
    if stage == 2:  # gradients are then summed straight into the partition, and not in two more tensors of its size
        zero_optimizer._use_compact_grad_partition_buffer = lambda _group: True
