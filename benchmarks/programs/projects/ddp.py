"""DistributedDataParallel, for torchrun."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 20), torch.randn(48, 5))
model = DistributedDataParallel(nn.Sequential(nn.Linear(20, 32), nn.GELU(), nn.Linear(32, 5)))
model = torch.compile(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for inputs, targets in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    print(dist.get_rank(), loss.item())
dist.destroy_process_group()
