"""A BERT classifier in a training loop of its own, with dropout and a schedule."""

import torch
from transformers import BertConfig, BertForSequenceClassification, get_scheduler

torch.manual_seed(0)
config = BertConfig(
    vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4
)
model = torch.compile(BertForSequenceClassification(config))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
schedule = get_scheduler("linear", optimizer, num_warmup_steps=0, num_training_steps=3)

model.train()
for _ in range(3):
    batch = {"input_ids": torch.randint(1, 128, (4, 12)), "labels": torch.randint(2, (4,))}
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    print(loss.item())
