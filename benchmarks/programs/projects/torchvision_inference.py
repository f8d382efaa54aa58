"""A ResNet-18 of torchvision, behind the transforms of its weights."""

import torch
from torchvision.models import ResNet18_Weights, resnet18

torch.manual_seed(0)
preprocess = ResNet18_Weights.DEFAULT.transforms(crop_size=64, resize_size=72)
model = torch.compile(resnet18().eval())
photo = torch.randint(256, (3, 90, 120), dtype=torch.uint8)
with torch.no_grad():
    print(model(preprocess(photo).unsqueeze(0)).softmax(dim=1).argmax())
