"""PyTorch DDP, with no Horovod: torchrun --standalone --nproc-per-node 2 examples/train_ddp.py"""

import arguments
import image_data
import torch
import torch.distributed as dist
from torch import nn

from hvd_compress import OneBit
from hvd_compress.torch import attach


def main() -> None:
    args = arguments.parse(__doc__)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    train, test = image_data.load(args.data)
    images, labels = map(torch.from_numpy, image_data.shard(train, rank, dist.get_world_size()))
    network = nn.Sequential(
        *(nn.Linear(images.shape[1], 512), nn.ReLU()),
        *(nn.Linear(512, 2048), nn.ReLU()),
        nn.Linear(2048, 10),
    )

    compression = args.compression or OneBit(ef=True)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    attach(compression, model, optimizer)

    for epoch in range(args.epochs):
        for batch in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"Epoch {epoch + 1} of {args.epochs}: loss {loss.item():.3f}", flush=True)

    if rank == 0:
        guesses = network(torch.from_numpy(test[0])).argmax(1).numpy()
        arguments.report((guesses == test[1]).mean(), compression)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
