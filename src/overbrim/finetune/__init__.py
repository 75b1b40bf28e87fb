"""``overbrim finetune``: fine-tuning of a causal language model."""
