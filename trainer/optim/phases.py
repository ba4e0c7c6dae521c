"""Several optimizers as one, of which each phase of a step uses its own."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from trainer.errors import UserError


class PhasedOptimizer(Optimizer):
    """Has the groups and the state of all its members, so that a scheduler and a checkpoint see one optimizer."""

    def __init__(self, members: Mapping[str, Optimizer]) -> None:
        groups = [group | {"phase": name} for name, member in members.items() for group in member.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise UserError("Some parameters are in several of the optimizers. Give each parameter to one.")
        if len({bool(member.defaults.get("fused")) for member in members.values()}) > 1:
            raise UserError("Only some of the optimizers are fused. Pass fused=True to all, or to none.")
        super().__init__(groups, {})
        self.members, self.phase = dict(members), next(iter(members))
        for member in members.values():
            self.defaults |= member.defaults | {"phase": None}
            self.state.update(member.state)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        # A backend may have replaced the groups and the state since the last step.
        member = self.members[self.phase]
        member.param_groups = [group for group in self.param_groups if group["phase"] == self.phase]
        member.state = self.state
        member.step()


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return list(optimizer.members.values()) if isinstance(optimizer, PhasedOptimizer) else [optimizer]
