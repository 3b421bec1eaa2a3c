"""transformers: expert parallelism by `ep_implementation="tensorweir"`, and offloaded models."""

from ._experts import *  # noqa: F403
from ._load import *  # noqa: F403
