"""The command line that the training examples share."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from hvd_compress import Compressor, from_config


def parse(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder (default: the digits)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--compression",
        type=_compressor,
        help="""a config such as '{"compressor": "topk", "k": 0.01}' (default: OneBit(ef=True))""",
    )
    return parser.parse_args()


def report(accuracy: float, compression: Compressor) -> None:
    stats = compression.stats()
    print(stats)
    print(
        f"Test accuracy {accuracy:.1%}. Each rank sent {stats.wire_bytes / 1e6:.1f} MB in place "
        f"of {stats.dense_bytes / 1e6:.1f} MB: {stats.ratio:.1f} times fewer bytes."
    )


def _compressor(text: str) -> Compressor:
    try:
        return from_config(json.loads(text))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
