"""What a dataset was asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..runtime.limits import Limits
from ..tfrecord.features import Features

type Map = Callable[[Any, np.random.Generator], Any]

#: The column that marks the rows which only fill up a batch.
IS_PADDING = "is_padding"


@dataclass(frozen=True, repr=False)  # storage_options may hold secrets
class Settings:
    features: Features | None
    batch_size: int
    shuffle: bool
    seed: int
    shuffle_bytes: int
    map: Map | None
    threads: int | None
    skip_damaged: bool
    max_record_size: int
    limits: Limits | None
    storage_options: Mapping[str, Any] | None
