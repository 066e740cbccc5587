"""An exported graph as a module. Its norm and linear operations become layers again, so that they can be adapted."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

DTYPES = {
    1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64, 6: torch.float16, 7: torch.float32,
    8: torch.float64, 12: torch.bool, 13: torch.bfloat16,
}  # fmt: skip
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_CHECKS = ("_assert", "sym_constrain")
_REACH_FILES = ("from_file", "save")
_BATCH_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")
_DEVICE = "$device"


class _Name(NamedTuple):
    name: str


class _BatchNorm(nn.BatchNorm2d):
    def _check_input_dim(self, input: Tensor) -> None:
        """The operation is the same for any number of dimensions."""


class _Step(NamedTuple):
    target: str  # an operation, or one of the layers
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Any]
    last_uses: list[str]


class Steps(nn.Module):
    def __init__(self, program: Any, tensors: dict[str, Tensor], images: str, fixed_batch: int | None) -> None:
        super().__init__()
        self._images, self._fixed_batch = images, fixed_batch
        self.layers, self.weights = nn.ModuleDict(), nn.ParameterDict()
        outputs = [spec["user_output"]["arg"] for spec in program["signature"]["output_specs"] if "user_output" in spec]
        self._output: str = _value(outputs[0]).name
        nodes = [node for node in program["graph"]["nodes"] if not any(word in node["target"] for word in _CHECKS)]
        self._steps = [self._step(node, tensors) for node in nodes]
        needed = {self._output}
        for step in reversed(self._steps):
            step.last_uses.extend({*_names([*step.arguments, *step.keywords.values()])} - needed)
            needed.update(step.last_uses)
        for name in sorted(needed & tensors.keys()):
            self.weights[name] = nn.Parameter(tensors[name], requires_grad=False)

    def _step(self, node: Any, tensors: dict[str, Tensor]) -> _Step:
        target, results = node["target"], [*map(_value, node["outputs"])]
        given = {each["name"]: _value(each["arg"]) for each in node["inputs"]}
        if given.get("training") or given.get("train"):
            raise ValueError("it was exported in training mode; call `eval()` first")
        _operation(target)
        stored = {key: tensors.get(each.name) if isinstance(each, _Name) else each for key, each in given.items()}
        if (layer := _layer(target.split(".")[-2], stored)) is not None:
            self.layers[name := str(len(self.layers))] = layer
            return _Step(name, [given["input"]], {}, results[:1], [])
        keywords = {each["name"]: given.pop(each["name"]) for each in node["inputs"] if each.get("kind") == 2}
        return _Step(target, [*given.values()], keywords, results, [])

    def forward(self, x: Tensor) -> Tensor:
        if not (size := self._fixed_batch):
            return self._run(x)
        padded = torch.cat([x, x[:1].expand(-len(x) % size, -1, -1, -1)])
        return torch.cat([*map(self._run, padded.split(size))])[: len(x)]

    def _run(self, x: Tensor) -> Any:
        values = {**self.weights, self._images: x, _DEVICE: x.device}

        def look_up(each: Any) -> Any:
            if isinstance(each, _Name):
                return values[each.name]
            return [*map(look_up, each)] if isinstance(each, list) else each

        for step in self._steps:
            function = self.layers[step.target] if step.target.isdecimal() else _operation(step.target)
            keywords = {key: look_up(each) for key, each in step.keywords.items()}
            made = function(*look_up(step.arguments), **keywords)
            names = step.results[0] if step.results and isinstance(step.results[0], list) else step.results
            made = made if isinstance(made, list | tuple) else [made]
            values |= {each.name: value for each, value in zip(names, made, strict=False) if each}
            for name in step.last_uses:
                del values[name]
        return values[self._output]

    @torch.no_grad()
    def widen_if_possible(self, sample: Tensor) -> None:
        """Many graphs of a fixed batch size take any other just as well."""
        with suppress(RuntimeError):
            if self._fixed_batch and torch.allclose(self.eval()(sample), self._run(sample), rtol=1e-3, atol=1e-4):
                self._fixed_batch = None


@cache
def _operation(target: str) -> Callable[..., Any]:
    match target.split("."):
        case ["_operator", name] if name in _ARITHMETIC:
            return getattr(operator, name)
        case ["torch", "ops", "aten", "view" | "_unsafe_view", "default"]:  # strides differ from those at export
            return torch.reshape
        case ["torch", "ops", "aten", name, overload] if name not in _REACH_FILES:
            found = getattr(getattr(torch.ops.aten, name, None), overload, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
    raise ValueError(f"it calls `{target[:80]}`, and only torch's tensor operations are run")


def _value(argument: Any) -> Any:
    if not isinstance(argument, dict):
        return [*map(_value, argument)] if isinstance(argument, list) else argument
    match [*argument.items()]:
        case [("name" | "as_name", str(name))]:
            return _Name(name)
        case [("as_none", _)]:
            return None
        case [("as_memory_format", _)]:
            return torch.contiguous_format
        case [("as_layout", _)]:
            return torch.strided
        case [("as_device", _)]:
            return _Name(_DEVICE)
        case [("as_scalar_type", code)]:
            return DTYPES[code]
        case [("as_float", number)]:
            return float(number)  # infinities are written as text
        case [(kind, inner)] if kind not in ("as_graph", "as_custom_obj", "as_operator"):
            return _value(inner)
    raise ValueError(f"it has an argument of a kind that isn't read: {[*argument][:1]}")


def _names(values: list[Any]) -> list[str]:
    nested = [name for each in values if isinstance(each, list) for name in _names(each)]
    return nested + [each.name for each in values if isinstance(each, _Name)]


def _layer(operation: str, given: dict[str, Any]) -> nn.Module | None:
    """None unless its weight and bias are stored tensors."""
    state = {key: value for key, value in given.items() if isinstance(value, Tensor) and key != "input"}
    if not {"weight", "bias"} <= state.keys():
        return None
    width, eps = len(state["weight"]), given.get("eps", 1e-5)
    layer: nn.Module
    if operation in _BATCH_NORMS and "running_mean" in state:
        layer = _BatchNorm(width, eps)
    elif operation in ("layer_norm", "native_layer_norm"):
        layer = nn.LayerNorm(given["normalized_shape"], eps)
    elif operation == "group_norm":
        layer = nn.GroupNorm(given["num_groups"], width, eps)
    elif operation == "linear":
        layer = nn.Linear(state["weight"].shape[1], width)
    else:
        return None
    layer.load_state_dict(state, strict=False)
    return layer
