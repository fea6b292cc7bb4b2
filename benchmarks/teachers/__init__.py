"""How well teachers teach across vocabularies: on a toy, and with real models."""
