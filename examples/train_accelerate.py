"""Accelerate: torchrun --standalone --nproc-per-node 2 examples/train_accelerate.py"""

import accelerate
import arguments
import torch
from digits import Classifier

from hvd_compress import OneBit
from hvd_compress.torch import attach


def main() -> None:
    args = arguments.parse(__doc__)
    network, compression = Classifier(args.data), args.compression or OneBit(ef=True)
    accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
    attach(compression, accelerator)
    model, optimizer, loader = accelerator.prepare(
        network,
        torch.optim.AdamW(network.parameters(), 3e-3),
        torch.utils.data.DataLoader(network.examples, 32, shuffle=True),
    )
    for _ in range(args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
    if accelerator.is_main_process:
        arguments.report(network.accuracy(), compression)


if __name__ == "__main__":
    main()
