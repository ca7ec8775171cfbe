"""Drop-in replacements for `torch.load` and `torch.save`, for any location."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

import torch

from .. import blocking
from ..checkpoint.drafts import SaveOptions
from ..errors import UsageError
from ..storage.store import Destination, SourceLike

type MapLocation = str | torch.device | Mapping[str, str] | Callable[[Any, str], Any] | None


def save(
    obj: Any,
    f: Destination,
    pickle_module: Any = None,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    **options: Unpack[SaveOptions],
) -> None:
    """`torch.save`: always its ZIP format at protocol 2, with numpy arrays kept as arrays."""
    _refuse_pickle_module(pickle_module)
    blocking.save(obj, f, **SaveOptions(format="torch", keep_arrays=True) | options)


def load(
    f: SourceLike,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Any:
    """`torch.load`. By default each tensor returns to the device that it was saved from.

    Whatever `weights_only` says, nothing in the pickle is run: classes that are not in `allow=` or among
    torch's safe globals load as `Opaque`. `mmap` and `encoding` have no effect. `options` are `load`'s.
    """
    _refuse_pickle_module(pickle_module)
    allow = with_safe_globals(options.pop("allow", ()))
    return blocking.load(f, device=lambda saved_on: place(map_location, saved_on), allow=allow, **options)


def with_safe_globals(allow: Iterable[type]) -> list[type]:
    return [*(each for each in torch.serialization.get_safe_globals() if isinstance(each, type)), *allow]


def _refuse_pickle_module(module: Any) -> None:
    if module is not None and module.__name__ != "pickle":
        raise UsageError(f"pickle_module={module.__name__} is not supported")


def place(map_location: MapLocation, saved_on: str) -> torch.device:
    chosen: Any = map_location
    if isinstance(map_location, Mapping):
        chosen = map_location.get(saved_on)
    elif callable(map_location):
        # Asked about an empty storage, since the real one is read straight to where it belongs.
        chosen = getattr(map_location(torch.UntypedStorage(), saved_on), "device", None)
    try:
        device = torch.device(saved_on if chosen is None else chosen)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = f"a tensor saved on {saved_on!r} cannot go to {str(chosen or saved_on)!r}; pass map_location='cpu'"
        raise UsageError(reason) from error
    return device
