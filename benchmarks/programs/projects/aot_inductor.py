"""A model of timm, exported with a dynamic batch, packaged by AOTInductor and loaded again."""

import timm
import torch

torch.manual_seed(0)
model = timm.create_model("test_resnet", num_classes=10, zero_init_last=False).eval()
with torch.no_grad():
    batch = torch.export.Dim("batch", min=1, max=64)
    exported = torch.export.export(
        model, (torch.rand(2, 3, 32, 32),), dynamic_shapes={"x": {0: batch}}
    )
    package = torch._inductor.aoti_compile_and_package(exported, package_path="model.pt2")

loaded = torch._inductor.aoti_load_package(package)
print(loaded(torch.rand(3, 3, 32, 32)).argmax(dim=1))
