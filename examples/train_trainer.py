"""Hugging Face's Trainer: torchrun --standalone --nproc-per-node 2 examples/train_trainer.py"""

import arguments
import torch
import transformers
from digits import Classifier

from hvd_compress import OneBit
from hvd_compress.torch import attach


def main() -> None:
    args = arguments.parse(__doc__)
    model, compression = Classifier(args.data), args.compression or OneBit(ef=True)
    settings = transformers.TrainingArguments(
        num_train_epochs=args.epochs,
        per_device_train_batch_size=32,
        learning_rate=3e-3,
        logging_strategy="epoch",
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = transformers.Trainer(model, settings, train_dataset=model.examples)
    attach(compression, trainer)
    trainer.train()
    if trainer.is_world_process_zero():
        arguments.report(model.accuracy(), compression)


if __name__ == "__main__":
    main()
