"""Reward models that come with their own code, in the three styles that are common on the hub."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import LlamaConfig, LlamaModel, LlamaPreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import ModelOutput


@dataclass
class GatedOutput(ModelOutput):
    rewards: torch.Tensor | None = None
    score: torch.Tensor | None = None


class Gated(LlamaPreTrainedModel):
    """Like ArmoRM: several objectives, mixed by a gate that reads the end of the prompt."""

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.regression_layer = nn.Linear(config.hidden_size, 5, bias=False)
        self.mixing = nn.Parameter(torch.eye(5))
        self.gating = nn.Sequential(nn.Linear(config.hidden_size, 5), nn.Softmax(-1))
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        hidden = self.model(input_ids, attention_mask)[0]
        rows = torch.arange(len(input_ids))
        prompt_ends = [ids.index(self.config.eos_token_id) for ids in input_ids.tolist()]
        rewards = self.regression_layer(hidden[rows, attention_mask.sum(1) - 1])
        score = (self.gating(hidden[rows, prompt_ends]) * (rewards @ self.mixing)).sum(1)
        return GatedOutput(rewards=rewards, score=score)


class NovelConfig(LlamaConfig):
    model_type = "novel"


class Novel(LlamaPreTrainedModel):
    """Like InternLM2's: an architecture that transformers lacks, under a linear `v_head`."""

    config_class = NovelConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.v_head = nn.Linear(config.hidden_size, 1, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        values = self.v_head(self.model(input_ids, attention_mask)[0])
        last = attention_mask.sum(1) - 1
        return SequenceClassifierOutput(logits=values[torch.arange(len(values)), last])


class Deep(LlamaPreTrainedModel):
    """Like Qwen-Math-RM: two layers named `score`. It reads the last column, even if padded."""

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.model = LlamaModel(config)
        self.score = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        hidden = self.model(input_ids, attention_mask)[0]
        return SequenceClassifierOutput(logits=self.score(hidden[:, -1]))
