"""The core: a compressed mean of named tensors. It knows no training loop, and calls no client.

work = exchange.start(context)
work.add(indices, tensors)
work.wait()
work.commit()  # or work.abort()
"""

from .consensus import ON_ALL_RANKS, check_at_checkpoint
from .context import Outcome, StepContext
from .exchange import Exchange
from .pool import ExchangePool
from .runtime import OTHER_WEIGHTS, Runtime
from .undecided import Undecided
from .work import Work
