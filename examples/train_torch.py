"""PyTorch with Horovod: horovodrun -np 2 python examples/train_torch.py"""

import arguments
import horovod.torch as hvd
import image_data
import torch
from torch import nn

from hvd_compress import OneBit


def main() -> None:
    args = arguments.parse(__doc__)
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, test = image_data.load(args.data)
    images, labels = map(torch.from_numpy, image_data.shard(train, hvd.rank(), hvd.size()))
    model = nn.Sequential(
        *(nn.Linear(images.shape[1], 512), nn.ReLU()),
        *(nn.Linear(512, 2048), nn.ReLU()),
        nn.Linear(2048, 10),
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    compression = args.compression or OneBit(ef=True)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        named_parameters=model.named_parameters(),
        compression=compression,
    )

    for epoch in range(args.epochs):
        for batch in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        if hvd.rank() == 0:
            print(f"Epoch {epoch + 1} of {args.epochs}: loss {loss.item():.3f}", flush=True)

    if hvd.rank() == 0:
        guesses = model(torch.from_numpy(test[0])).argmax(1).numpy()
        arguments.report((guesses == test[1]).mean(), compression)


if __name__ == "__main__":
    main()
