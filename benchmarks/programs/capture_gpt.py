"""Capture a pretrained GPT-2 and its backward pass: capture_gpt.py NAME TOKENS FOLDER"""

import sys
import this  # Any English text will do.

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness as repromatrix

name, count, folder = sys.argv[1:]
text = "".join(this.d.get(letter, letter) for letter in this.s)
tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
    text, return_tensors="pt"
).input_ids[:, : int(count)]
gpt = AutoModelForCausalLM.from_pretrained(name).eval()
with torch.no_grad(), repromatrix.capture(gpt, folder, route="classes"):
    gpt(input_ids=tokens, use_cache=False)
