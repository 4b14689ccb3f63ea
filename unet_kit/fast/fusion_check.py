"""Decide whether FusedUNet may replace a model: only if its code and layers are the known ones.

Comparing outputs would miss an edit to the gradient, or one that applies to few inputs. So the
`forward` methods are compared with the copies below, by bytecode, which ignores comments.
"""

import dis
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HOOK_TYPES = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def run_expected_inception(self: Any, x: Tensor) -> Tensor:
    return torch.cat([self.one(x), self.three(x), self.five(x), self.pooled(x)], dim=1)


def run_expected_u(self: Any, x: Tensor) -> Tensor:
    skips = []
    for block in self.down:
        x = block(x)
        skips.append(x)
        x = self.pool(x)
    x = self.bottom(x)
    for block in self.up:
        x = F.interpolate(block(x), scale_factor=2, mode="nearest")
        x = torch.cat([x, skips.pop()], dim=1)
    return self.head(x)


def get_instructions(function: Any) -> list[tuple[str, object]]:
    """Return the bytecode with local variables as indices, so that renaming one changes nothing."""
    instructions = []
    for instruction in dis.get_instructions(function):
        operand = instruction.arg if "FAST" in instruction.opname else instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            operand = function.__globals__.get(operand, operand)
        instructions.append((instruction.opname, operand))
    return instructions


def has_forward(module: nn.Module, expected: Any) -> bool:
    return get_instructions(type(module).forward) == get_instructions(expected)


def is_intercepted(module: nn.Module) -> bool:
    """Return whether calling `module` runs anything besides the `forward` of its class."""
    if "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
        return True
    # Torch has no public way to list hooks.
    local_hooks = [getattr(module, f"_{name}") for name in HOOK_TYPES]
    global_hooks = [getattr(nn.modules.module, f"_global_{name}") for name in HOOK_TYPES]
    return any(local_hooks + global_hooks)


def describe_layers(module: Any) -> object:
    """Return the layer types and settings that fusion depends on, without the channel counts."""
    if type(module) is nn.Sequential:
        return [describe_layers(layer) for layer in module]
    if type(module) is nn.Conv2d:
        geometry = module.kernel_size, module.padding, module.stride, module.dilation
        return geometry, module.groups, module.padding_mode, module.bias is not None
    if type(module) is nn.BatchNorm2d:
        return module.eps, module.momentum, module.affine, module.track_running_stats
    if type(module) is nn.MaxPool2d:
        return repr(module)
    return type(module)


def describe_conv(size: int, has_bias: bool = False) -> object:
    geometry = (size, size), (size // 2, size // 2), (1, 1), (1, 1)
    return geometry, 1, "zeros", has_bias


UNIT_1X1 = [describe_conv(1), (1e-5, 0.1, True, True), nn.ReLU]
UNIT_3X3 = [describe_conv(3), *UNIT_1X1[1:]]
INCEPTION_BRANCHES = {
    "one": UNIT_1X1,
    "three": [UNIT_1X1, UNIT_3X3],
    "five": [UNIT_1X1, UNIT_3X3, UNIT_3X3],
    "pooled": [describe_layers(nn.MaxPool2d(3, stride=1, padding=1)), UNIT_1X1],
}


def is_fusable_block(block: nn.Module) -> bool:
    if describe_layers(block) == UNIT_3X3:
        return True
    branches = {name: describe_layers(branch) for name, branch in block.named_children()}
    if branches != INCEPTION_BRANCHES or not has_forward(block, run_expected_inception):
        return False
    # The fused block applies one BatchNorm to equal shares of its channels.
    norms = [layer for layer in block.modules() if isinstance(layer, nn.BatchNorm2d)]
    return len(norms) == 7 and len({(norm.num_features, norm.training) for norm in norms}) == 1


def is_fusable(model: Any) -> bool:
    return (
        has_forward(model, run_expected_u)
        and not any(map(is_intercepted, model.modules()))
        and describe_layers(model.pool) == describe_layers(nn.MaxPool2d(2))
        and describe_layers(model.head) == describe_conv(1, has_bias=True)
        and all(map(is_fusable_block, [*model.down, model.bottom, *model.up]))
    )
