"""A completions server that gives a tiny model's prompt log-probs, in the shape of vLLM's."""

import torch
import transformers

from tests.servers import MockServer


class CompletionsServer(MockServer):
    def __init__(self, folder, **faults):
        super().__init__(**faults)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def answer(self, path, body):
        if path != "/v1/completions":
            return 404
        ids = body["prompt"]
        with self._lock:
            logprobs = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
            decoded = [self.tokenizer.decode([index]) for index in ids[1:]]
        entries = [
            {str(index): {"logprob": float(row[index]), "rank": 1, "decoded_token": text}}
            for index, row, text in zip(ids[1:], logprobs, decoded, strict=False)
        ]
        usage = {"prompt_tokens": len(ids), "completion_tokens": 1, "total_tokens": len(ids) + 1}
        choice = {"index": 0, "text": "a", "prompt_logprobs": [None, *entries]}
        return {"model": body["model"], "choices": [choice], "usage": usage}
