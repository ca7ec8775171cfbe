"""Restores objects that have `state_dict` and `load_state_dict`: modules, optimizers, schedulers and others."""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..arrays.dtypes import of_array
from ..arrays.payloads import is_torch_tensor
from ..arrays.sharded import is_dtensor
from ..errors import UsageError
from ..runtime.tasks import sharing_the_gil
from .catalog import view_of
from .materialize import Materializer, references_in
from .nodes import TensorRef
from .targets import Binding, is_tensor
from .tree import join, walk

# State of torch's own optimizers that has its parameter's shape.
_LIKE_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"),
    *("acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class StatefulBinder:
    def __init__(self, binding: Binding, materializer_for: Callable[[bool], Materializer], flattened: bool) -> None:
        """`materializer_for(True)` makes torch tensors, and `(False)` numpy arrays.

        A `flattened` file has made all its dict keys text, and has dropped its empty dicts.
        """
        self._binding, self._materializer_for, self._flattened = binding, materializer_for, flattened

    def __call__(self, key: str, target: Any) -> None:
        torch = sys.modules.get("torch")
        if torch and isinstance(target, torch.nn.Module):
            self._module(torch, key, target)
        elif (saved := self._saved(key)) is None:
            self._binding.report.missing.append(key)
        elif torch and isinstance(target, torch.optim.Optimizer):
            self._optimizer(key, target, saved)
        else:
            self._other(key, target, saved)

    def _saved(self, key: str) -> Any:
        """The subtree at `key`. A flat file, such as a safetensors one, has only the keys under it."""
        catalog = self._binding.catalog
        if key in catalog.nodes:
            return catalog.nodes[key]
        under = {name[len(key) + 1 :]: node for name, node in catalog.tensors.items() if name.startswith(f"{key}.")}
        return under or None

    def _module(self, torch: Any, prefix: str, module: Any) -> None:
        """Parameters and buffers are filled in place. Whatever else its state has goes through its own loader."""
        binding, state = self._binding, module.state_dict(keep_vars=True)
        live = {id(tensor): tensor for tensor in itertools.chain(module.parameters(), module.buffers())}
        fresh, materializer = {}, self._materializer_for(True)
        for name, value in sharing_the_gil(state.items()):
            key = join(prefix, name)
            if torch.nn.parameter.is_lazy(value):
                binding.problems.append(f"{key!r} is not initialized; run the lazy module once first")
            elif id(value) in live and value.layout is torch.strided and not value.is_quantized:
                binding.tensor(key, value)
            elif key in binding.catalog.nodes:
                fresh[name] = binding.catalog.nodes[key]
                binding.claim(key, fresh[name])
                if not name.endswith("_extra_state"):
                    self._compare(key, value, materializer)
            else:
                binding.report.missing.append(key)

        def load(values: dict[str, Any]) -> None:
            state.update(values)
            # Copying a tensor onto itself costs nothing, and the module's hooks run as they always do.
            with torch.inference_mode(any(tensor.is_inference() for tensor in live.values())):
                module.load_state_dict(state)

        self._later(prefix, fresh, materializer, load)

    def _optimizer(self, prefix: str, optimizer: Any, saved: Any) -> None:
        binding, materializer = self._binding, self._materializer_for(True)
        binding.claim(prefix, saved)
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        try:
            numbers = [list(group["params"]) for group in saved["param_groups"]]
            if self._flattened:
                by_text = {str(number): number for number in itertools.chain(*numbers)}
                saved = {
                    **saved,
                    "state": {by_text.get(key, key): each for key, each in saved.get("state", {}).items()},
                }
            states = [dict(saved["state"].get(number, {})) for group in numbers for number in group]
            saved_options = set(saved["param_groups"][0])
        except LookupError, TypeError, AttributeError, ValueError:
            return binding.problems.append(f"{prefix!r} is not an optimizer's state in the file")
        if sizes != list(map(len, numbers)):
            return binding.problems.append(
                f"{prefix!r} has parameter groups of {list(map(len, numbers))} in the file and {sizes} in the target"
            )
        stock = type(optimizer).__module__.startswith("torch.optim")
        if stock and (absent := _essential_options(optimizer) - saved_options):
            return binding.problems.append(
                f"{prefix!r} in the file is not the state of a {type(optimizer).__name__}: it lacks {sorted(absent)}"
            )
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for number, parameter, state in zip(itertools.chain(*numbers), parameters, states, strict=True):
            for name, ref in state.items():
                if type(ref) is not TensorRef:
                    continue
                key, current = (
                    join(prefix, f"state.{number}.{name}"),
                    optimizer.state.get(parameter, {}).get(name),
                )
                if stock and name in _LIKE_PARAMETER:
                    binding.check(key, ref, parameter.shape, ref.dtype)
                if id(ref) not in materializer.built and _same_kind(ref, current) and key in binding.catalog.tensors:
                    binding.tensor(key, current)
                    materializer.built[id(ref)] = current
                elif is_dtensor(parameter) and (ref.shape or name in _LIKE_PARAMETER):
                    self._sharded_like(parameter, key, ref, materializer)
                elif ref.shape:
                    materializer.devices[ref.storage] = parameter.device
        self._later(prefix, saved, materializer, optimizer.load_state_dict, optimizer.param_groups[0]["params"])

    def _other(self, prefix: str, target: Any, saved: Any) -> None:
        self._binding.claim(prefix, saved)
        state = target.state_dict()
        current = [(join(prefix, key) if key else prefix, node) for key, node in walk(state)]
        tensors = [(key, node) for key, node in current if is_tensor(node)]
        as_torch = any(is_torch_tensor(tensor) for _, tensor in tensors) if tensors else "torch" in sys.modules
        materializer = self._materializer_for(as_torch)
        for key, tensor in tensors:
            if key in self._binding.catalog.nodes:
                self._compare(key, tensor, materializer)
            else:
                self._binding.report.missing.append(key)
        self._later(
            prefix, _keyed_like(state, saved) if self._flattened else saved, materializer, target.load_state_dict
        )

    def _sharded_like(self, model: Any, key: str, ref: TensorRef, materializer: Materializer) -> None:
        """Have `ref` rebuilt as a `DTensor` that is placed as `model` is."""
        from ..arrays import tensors

        if id(ref) not in materializer.built:
            fresh = sys.modules["torch"].empty_like(model, dtype=tensors.TO_TORCH.get(ref.dtype))
            self._binding.tensor(key, fresh)
            materializer.built[id(ref)] = fresh

    def _compare(self, key: str, current: Any, materializer: Materializer) -> None:
        view = view_of(self._binding.catalog.nodes[key])
        if is_dtensor(current) and type(view) is TensorRef:
            self._sharded_like(current, key, view, materializer)
        if view and is_tensor(current) and 0 not in current.shape:  # an empty one is a placeholder
            self._binding.check(key, view, current.shape, _dtype_of(current))

    def _later(
        self,
        key: str,
        saved: Any,
        materializer: Materializer,
        load: Callable[[Any], object],
        near: Iterable[Any] = (),
    ) -> None:
        """Read `saved` into new memory, and then hand it to `load`."""
        binding = self._binding
        if problem := materializer.unknown_class(key, saved):
            return binding.problems.append(problem)
        refs = [ref for ref in references_in(saved) if id(ref) not in materializer.built]
        materializer.reserve_tensors(refs, binding.reads)
        built: list[Any] = []
        binding.builders.append(lambda: built.append(materializer.rebuild(saved)))
        binding.finishers.append(lambda: _load(key, load, built[0], near))


def _keyed_like(current: Any, saved: Any) -> Any:
    """`saved`, with the keys and the empty dicts that flattening took from it, as far as `current` shows them."""
    if type(saved) is list and type(current) is list:
        return [*map(_keyed_like, current, saved, strict=False), *saved[len(current) :]]
    if type(saved) is not dict or not isinstance(current, Mapping):
        return saved
    keys, numbered = {str(key): key for key in current}, bool(current) and all(type(key) is int for key in current)
    result: Any = Counter() if type(current) is Counter else {}
    for text, value in saved.items():
        key = keys.get(text, int(text) if numbered and _INTEGER.fullmatch(str(text)) else text)
        result[key] = _keyed_like(current.get(key), value)
    for key, value in current.items():
        if key not in result and isinstance(value, Mapping) and not value:
            result[key] = value
    return result


def _load(key: str, load: Callable[[Any], object], state: Any, near: Iterable[Any]) -> None:
    with ExitStack() as stack:
        for device in {tensor.device for tensor in near}:
            from ..arrays import staging

            stack.enter_context(staging.on_callers_stream(device))
        try:
            load(state)
        except Exception as error:
            raise UsageError(f"load_state_dict of {key or 'the target'!r} failed: {error!r}") from error


def _essential_options(optimizer: Any) -> set[str]:
    """Options that tell kinds of optimizer apart, and that every release of torch has saved."""
    return {"betas", "momentum", "alpha", "rho", "etas", "lr_decay", "lambd"} & set(optimizer.defaults)


def _dtype_of(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray):
        return of_array(tensor)
    from ..arrays import tensors

    return tensors.FROM_TORCH.get(tensor.dtype)


def _same_kind(ref: TensorRef, current: Any) -> bool:
    return is_torch_tensor(current) and tuple(current.shape) == ref.shape and _dtype_of(current) is ref.dtype
