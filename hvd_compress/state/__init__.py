"""What a rank remembers about each tensor: by name in the store, and in arenas for the kernels."""

from .arenas import Arenas
from .merge import Merge, in_place
from .names import Names, user_names
from .spec import TensorSpec, check_dtype
from .store import Description, Store, TensorState, read_snapshot

__all__ = [
    "Arenas",
    "Description",
    "Merge",
    "Names",
    "Store",
    "TensorSpec",
    "TensorState",
    "check_dtype",
    "in_place",
    "read_snapshot",
    "user_names",
]
