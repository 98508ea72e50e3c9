"""LoRA fine-tuning, on the model code, tokenizer and template that generation uses."""
