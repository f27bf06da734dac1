"""A method of your own: torchrun --standalone --nproc-per-node 2 examples/train_average.py

Each rank trains alone for a few steps. Then the ranks average how far their weights have moved.
"""

import arguments
import image_data
import torch
import torch.distributed as dist
from torch import nn

from hvd_compress import OneBit
from hvd_compress.torch import average

LOCAL_STEPS = 4


def main() -> None:
    args = arguments.parse(__doc__)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    train, test = image_data.load(args.data)
    images, labels = map(torch.from_numpy, image_data.shard(train, rank, dist.get_world_size()))
    model = nn.Sequential(nn.Linear(images.shape[1], 2048), nn.ReLU(), nn.Linear(2048, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    compression = args.compression or OneBit(ef=True)
    weights = model.state_dict()  # These share the parameters' memory.
    shared = {name: weight.clone() for name, weight in weights.items()}
    for _ in range(args.epochs):
        for rows in torch.randperm(len(labels)).split(32 * LOCAL_STEPS):
            for batch in rows.split(32):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            changes = {name: weights[name] - shared[name] for name in weights}
            average(compression, changes)
            for name, change in changes.items():
                weights[name].copy_(shared[name].add_(change))

    if rank == 0:
        guesses = model(torch.from_numpy(test[0])).argmax(1).numpy()
        arguments.report((guesses == test[1]).mean(), compression)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
