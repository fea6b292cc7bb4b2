"""What a model's memory follows from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelShape:
    """Of a model as its role loads it. All are counts of numbers, not bytes."""

    parameters: int
    trained: int
    """The parameters that get a gradient."""
    active: int
    """The matrices' parameters that one token passes through: no embeddings, and its experts."""
    largest: int
    """The largest tensor."""
    adapter: int
    """The parameters that LoRA on every linear layer adds for each unit of rank."""
    layers: int
    width: int
    """Of the hidden states."""
    heads: int
    normalized: int
    """For each token: what passes through norms that transformers computes in fp32."""
    cached: int
    """For each token: the keys and values of all layers."""
    kv_heads: int
    logits: int
    """For each token that is read. 0 for a critic or a reward model."""
    recurrent: int
    """For each sequence: about the most that the states of its recurrent layers can hold."""
    packs: bool
    """Whether its sequences can share a row. Otherwise they are padded."""
    splits: int = 1
    """A sequence can be split over any number of ranks that divides this."""
    eager: bool = False
    """Whether its attention holds a score for each pair of tokens, which no fused kernel does."""
    bits: int | None = None
    """Of each weight, in a checkpoint that is quantized already."""
