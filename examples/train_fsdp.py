"""FSDP2, on 2 replicas: torchrun --standalone --nproc-per-node 4 examples/train_fsdp.py"""

import os

import arguments
import image_data
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hvd_compress import OneBit
from hvd_compress.torch import attach


def main() -> None:
    args = arguments.parse(__doc__)
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Each host holds one replica. A single host stands in for two.
    replicas = max(ranks // int(os.environ["LOCAL_WORLD_SIZE"]), 2)
    shape = replicas, ranks // replicas
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(0)
    train, test = image_data.load(args.data)
    images, labels = map(torch.from_numpy, image_data.shard(train, rank, ranks))
    model = nn.Sequential(
        *(nn.Linear(images.shape[1], 512), nn.ReLU()),
        *(nn.Linear(512, 2048), nn.ReLU()),
        nn.Linear(2048, 10),
    )
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)

    compression = args.compression or OneBit(ef=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    attach(compression, model, optimizer)

    for epoch in range(args.epochs):
        for batch in torch.randperm(len(labels)).split(16):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"Epoch {epoch + 1} of {args.epochs}: loss {loss.item():.3f}", flush=True)

    with torch.no_grad():  # All ranks take part, since each holds only a shard.
        guesses = model(torch.from_numpy(test[0])).argmax(1).numpy()
    if rank == 0:
        arguments.report((guesses == test[1]).mean(), compression)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
