"""A diffusion transformer that learns to predict noise, under Accelerate."""

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, DiTTransformer2DModel

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, dynamo_backend="inductor")
model = DiTTransformer2DModel(
    num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8, num_embeds_ada_norm=10
)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
scheduler = DDPMScheduler()

for _ in range(2):
    latents = torch.randn(4, 4, 8, 8)
    noise = torch.randn_like(latents)
    timesteps = torch.randint(1000, (4,))
    noisy = scheduler.add_noise(latents, noise, timesteps)
    predicted = model(noisy, timestep=timesteps, class_labels=torch.randint(10, (4,))).sample
    loss = torch.nn.functional.mse_loss(predicted, noise)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
