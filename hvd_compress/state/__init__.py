"""What a rank remembers about each tensor: by name in the store, and in arenas for the kernels."""

from .arenas import Arenas
from .habits import Habits
from .merge import Merge, in_place
from .names import Names, user_names
from .sharding import Cut, Sharding
from .spec import TensorSpec, check_dtype
from .store import STATE_VERSION, WHOLE, Description, Store, TensorState, read_snapshot
