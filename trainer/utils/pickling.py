"""Sending the user's objects to other processes. It imports no torch: whoever has a module has done that."""

import io
import sys
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """Also takes a module with a parametrization, such as weight_norm's, which torch refuses to pickle."""

    def reducer_override(self, value: Any) -> Any:
        parametrize = sys.modules.get("torch.nn.utils.parametrize")
        if parametrize and isinstance(value, sys.modules["torch.nn"].Module) and parametrize.is_parametrized(value):
            return (
                _blank,
                (parametrize.type_before_parametrizations(value),),
                dict(vars(value)),
                None,
                None,
                _parametrize,
            )
        return super().reducer_override(value)


class ToTheHost(Pickler):
    """A tensor on a GPU would be unpickled on that same GPU by every process."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.device.type not in ("cpu", "meta"):
            own = (
                torch.nn.Parameter(value.detach().cpu(), value.requires_grad)
                if type(value) is torch.nn.Parameter
                else value.detach().cpu()
            )
            vars(own).update(vars(value))
            return own.__reduce_ex__(2)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    ToTheHost(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _parametrize(module: Any, attributes: dict[str, Any]) -> None:
    from torch.nn.utils import parametrize

    vars(module).update(attributes)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)
