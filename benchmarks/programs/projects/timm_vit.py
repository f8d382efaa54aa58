"""The five likeliest classes by a vision transformer of timm."""

import timm
import torch

torch.manual_seed(0)
model = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2).eval()
model = torch.compile(model)
with torch.inference_mode():
    logits = model(torch.rand(2, 3, 64, 64))
print(logits.softmax(dim=1).topk(5))
