"""What plain transformers and torch compute, one sequence at a time."""

import torch
import transformers

from tests.training.roles import SETTINGS


def language_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def distributions(model, transcript, size=None):
    """[actions, vocabulary] Log-probs before each action."""
    ids = torch.tensor([[*transcript.prompt_ids, *transcript.action_ids]]).long()
    return model(ids).logits[0, len(transcript.prompt_ids) - 1 : -1, :size].log_softmax(-1)


def logprobs(model, transcript, size=None):
    actions = torch.tensor(transcript.action_ids).long()
    return distributions(model, transcript, size).gather(1, actions[:, None])[:, 0]


def values(model, transcript):
    ids = torch.tensor([[*transcript.prompt_ids, *transcript.action_ids]]).long()
    return model.score(model.base_model(ids)[0])[0, len(transcript.prompt_ids) - 1 : -1, 0]


def adam(parameters, **settings):
    defaults = {"lr": SETTINGS["lr"], "eps": SETTINGS["eps"], "weight_decay": 0}
    return torch.optim.AdamW(parameters, **defaults | settings)


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
