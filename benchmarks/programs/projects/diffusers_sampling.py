"""A diffusion pipeline whose UNet is compiled."""

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=16,
    layers_per_block=1,
    block_out_channels=(8, 16),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
pipeline = DDIMPipeline(unet=unet, scheduler=DDIMScheduler())
pipeline.unet = torch.compile(pipeline.unet, fullgraph=True)
pipeline(num_inference_steps=3, generator=torch.Generator().manual_seed(0)).images[0].save(
    "sample.png"
)
