"""Lightning, which starts its own 2 ranks: python examples/train_lightning.py"""

import arguments
import lightning
import torch
from digits import Classifier

from hvd_compress import OneBit
from hvd_compress.torch import attach


class Module(lightning.LightningModule):
    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.network(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main() -> None:
    args = arguments.parse(__doc__)
    network, compression = Classifier(args.data), args.compression or OneBit(ef=True)
    trainer = lightning.Trainer(
        devices=2, max_epochs=args.epochs, logger=False, enable_checkpointing=False
    )
    attach(compression, trainer)
    trainer.fit(Module(network), torch.utils.data.DataLoader(network.examples, 32, shuffle=True))
    if trainer.is_global_zero:
        arguments.report(network.accuracy(), compression)


if __name__ == "__main__":
    main()
