"""transformers: expert parallelism by `ep_implementation="tensorweir"`, and offloaded models."""

from ._experts import close_experts
from ._load import load

__all__ = ["close_experts", "load"]
