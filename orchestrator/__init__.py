"""The driver: it decides what happens when, and never holds weights or logits."""
