"""A small ConvNeXt of torchvision, trained from a DataLoader with worker processes."""

import torch
from torchvision.datasets import FakeData
from torchvision.models.convnext import CNBlockConfig, ConvNeXt
from torchvision.transforms import v2


def main():
    torch.manual_seed(0)
    transform = v2.Compose(
        [v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    )
    loader = torch.utils.data.DataLoader(
        FakeData(8, (3, 32, 32), transform=transform), batch_size=4, num_workers=2
    )
    stages = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]
    model = ConvNeXt(stages, stochastic_depth_prob=0.1, layer_scale=1.0, num_classes=10)
    model.compile()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for images, labels in loader:
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())


if __name__ == "__main__":
    main()
