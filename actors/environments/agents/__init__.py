"""The OpenAI-compatible endpoint through which an agent takes the policy's turns."""
