"""Greedy generation with a static cache and a compiled forward."""

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

torch.manual_seed(0)
config = Qwen2Config(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
)
model = Qwen2ForCausalLM(config).eval()
model.generation_config.cache_implementation = "static"
model.forward = torch.compile(model.forward, fullgraph=True)

prompt = torch.randint(128, (2, 6))
print(
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, do_sample=False
    )
)
