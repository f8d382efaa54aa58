"""A small EfficientNet of timm, trained with its optimizer, mixup and moving average."""

import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, random_seed

random_seed(0)
model = timm.create_model("test_efficientnet", num_classes=10)
average = ModelEmaV3(model)
optimizer = create_optimizer_v2(model, "sgd", lr=0.01, momentum=0.9)
mixup = Mixup(mixup_alpha=0.8, num_classes=10)
compiled = torch.compile(model)

for _ in range(2):
    images, targets = mixup(torch.rand(4, 3, 64, 64), torch.randint(10, (4,)))
    loss = SoftTargetCrossEntropy()(compiled(images), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update(model)
    print(loss.item())
