"""The policy's update on random weights, beside a plain transformers and DeepSpeed loop."""
