"""Finds a script's parameters under their plain names, however they are wrapped or sharded."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from lockstep._watch.patching import is_a
from lockstep._watch.wrappers import FSDP1, inner_name, policy_type, unwrapped

_FLAT_PARAMETER = "_flat_param"


@dataclass(eq=False)
class Weight:
    """A parameter that this rank holds whole."""

    name: str
    # The tensor that an optimizer is given for it.
    held: torch.Tensor
    shape: torch.Size
    device: torch.device
    # The type in which the model's code sees it.
    dtype: torch.dtype
    aliases: list[str] = field(default_factory=list)

    is_sharded = False

    def whole(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """Returns all of a tensor that is laid out as `held` is. Every rank must call it."""
        return None if tensor is None else tensor.detach().to_dense()

    def own_gradient(self) -> torch.Tensor | None:
        """Returns the part of the gradient that this rank holds."""
        return self.held.grad


class _DistributedWeight(Weight):
    """A DTensor, as FSDP2 and tensor parallelism make them."""

    is_sharded = True

    def whole(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else tensor.detach().to(self.device).full_tensor()

    def own_gradient(self) -> torch.Tensor | None:
        return None if self.held.grad is None else self.held.grad.to_local()


@dataclass(eq=False)
class _FlatWeight(Weight):
    """A stretch of one of FSDP1's flat parameters."""

    handle: Any = None
    stretch: Any = None

    is_sharded = True

    def _own(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None or not self.stretch.in_shard:
            return None
        start = 0 if self.handle._use_orig_params else self.stretch.offset_in_shard
        return tensor.detach().reshape(-1)[start : start + self.stretch.numel_in_shard]

    def whole(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        # The last element says whether any rank has a part.
        joined = torch.zeros(self.shape.numel() + 1, dtype=self.held.dtype, device=self.device)
        if (own := self._own(tensor)) is not None:
            joined.narrow(0, self.stretch.intra_param_start_idx, len(own)).copy_(own)
            joined[-1] = 1
        if self.handle.uses_sharded_strategy:
            dist.all_reduce(joined, group=self.handle.process_group)
        return joined[:-1].view(self.shape) if joined[-1] else None

    def own_gradient(self) -> torch.Tensor | None:
        return self._own(self.held.grad)


def outermost_modules(called: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Returns the largest modules that contain the called ones. A script may call only parts."""
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    trees = [(m, set(map(id, m.modules()))) for m in modules if id(m) not in children]
    trees.sort(key=lambda tree: -len(tree[1]))
    roots = [next(root for root, members in trees if id(m) in members) for m in called]
    return list({id(root): root for root in roots}.values())


class Weights:
    """The parameters of some modules, at a moment when no forward or backward is under way."""

    def __init__(self, roots: list[torch.nn.Module], loose: Iterable[torch.Tensor]) -> None:
        """`loose` are the parameters that the loss reads. Some may belong to no module."""
        self.all: list[Weight] = []
        # By a module's id, its parameters by their attributes.
        self.of_module: dict[int, dict[str, Weight]] = {}
        self.by_tensor: dict[int, Weight] = {}
        self._flat: dict[int, dict[str, Weight]] = {}
        kinds = [type(unwrapped(root)).__name__ for root in roots]
        for number, (root, kind) in enumerate(zip(roots, kinds, strict=True)):
            prefix = f"{kind}{number}." if kinds.count(kind) > 1 else f"{kind}."
            self._add_module(root, prefix if len(roots) > 1 else "", None)
        unknown = {id(tensor): tensor for tensor in loose if id(tensor) not in self.by_tensor}
        for number, tensor in enumerate(unknown.values(), 1):
            self._name(self._weight_of(tensor, None), f"parameter {number} outside the model")

    def trained(self) -> list[Weight]:
        return [weight for weight in self.all if weight.held.requires_grad]

    def held_as(self, tensors: Iterable[torch.Tensor]) -> Iterator[Weight]:
        wanted = set(map(id, tensors))
        return (weight for weight in self.trained() if id(weight.held) in wanted)

    def _weight_of(self, tensor: torch.Tensor, dtype: torch.dtype | None) -> Weight:
        if id(tensor) not in self.by_tensor:
            dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            if is_a(tensor, "DTensor"):
                device = torch.device(tensor.device_mesh.device_type)
                weight: Weight = _DistributedWeight("", tensor, tensor.shape, device, dtype)
            else:
                weight = Weight("", tensor, tensor.shape, tensor.device, dtype)
            self.by_tensor[id(tensor)] = weight
        return self.by_tensor[id(tensor)]

    def _name(self, weight: Weight, name: str) -> None:
        if weight.name:
            weight.aliases.append(name)
        else:
            weight.name = name
            self.all.append(weight)

    def _add_flat_parameter(self, handle: Any, dtype: torch.dtype | None) -> None:
        flat = handle.flat_param
        for index, (attribute, owner, _) in enumerate(flat._param_infos):
            held = flat._params[index] if handle._use_orig_params else flat
            shape, stretch = flat._shapes[index], flat._shard_param_infos[index]
            weight = _FlatWeight(
                "", held, shape, handle.device, dtype or held.dtype, [], handle, stretch
            )
            self._flat.setdefault(id(owner), {})[attribute] = self.by_tensor[id(held)] = weight
        for attribute, owner, _, first_attribute, first_owner, _ in flat._shared_param_infos:
            tied = self._flat[id(first_owner)][first_attribute]
            self._flat.setdefault(id(owner), {})[attribute] = tied

    def _add_module(self, module: torch.nn.Module, prefix: str, dtype: torch.dtype | None) -> None:
        if is_a(module, "FSDPModule"):
            module.reshard()
        if is_a(module, "FSDPModule") or is_a(module, FSDP1):
            dtype = policy_type(module)
        if is_a(module, FSDP1) and module._handle is not None:
            self._add_flat_parameter(module._handle, dtype)
        own = dict(self._flat.get(id(module), {}))
        for attribute, tensor in module._parameters.items():
            if tensor is not None and attribute != _FLAT_PARAMETER and attribute not in own:
                own[attribute] = self._weight_of(tensor, dtype)
        self.of_module[id(module)] = own
        for attribute, weight in own.items():
            self._name(weight, prefix + attribute)
        for name, child in module._modules.items():
            is_hidden = name in (inner_name(module), "_checkpoint_wrapped_module")
            if child is not None:
                self._add_module(child, prefix if is_hidden else f"{prefix}{name}.", dtype)
