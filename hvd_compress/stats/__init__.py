"""Counters, and the report that `compression.stats()` makes of them."""

from .ledger import ALONE, Account, Ledger, break_even_gbit
from .link import Link
from .report import BYPASSED, Stats, TensorStats
from .text import format_bytes, format_speed, format_table
from .verdict import shortfall
