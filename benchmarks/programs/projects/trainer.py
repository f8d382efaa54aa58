"""A small Llama under Hugging Face's Trainer."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--lora", action="store_true")
options = parser.parse_args()

set_seed(0)
config = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
)
model = LlamaForCausalLM(config)
if options.lora:
    from peft import LoraConfig, TaskType, get_peft_model

    model = get_peft_model(
        model, LoraConfig(task_type=TaskType.CAUSAL_LM, r=4, lora_alpha=8, lora_dropout=0.1)
    )

dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(128, (12, 16))]
arguments = TrainingArguments(
    output_dir="trained",
    per_device_train_batch_size=4,
    max_steps=3,
    logging_steps=1,
    use_cpu=True,
    torch_compile=True,
    gradient_checkpointing=options.checkpointing,
    bf16=options.bf16,
)
Trainer(model=model, args=arguments, train_dataset=dataset).train()
