"""Every architecture that both transformers and vLLM know, tried as a tiny random model."""
