"""DistributedDataParallel, for torchrun."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(20, 32)
        self.head = nn.Linear(32, 5)

    def forward(self, inputs):
        return self.head(nn.functional.gelu(self.hidden(inputs)))


dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 20), torch.randn(48, 5))
model = torch.compile(DistributedDataParallel(Net()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for inputs, targets in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    print(dist.get_rank(), loss.item())
dist.destroy_process_group()
