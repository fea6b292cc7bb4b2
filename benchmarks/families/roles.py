"""One language model in each role, against plain transformers on each sequence alone."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from actors.bridge import Tokens, Vocabulary
from actors.config import CriticConfig, PolicyConfig, ReferenceConfig, TrainerConfig
from actors.dry_load import check_model
from actors.errors import InputError
from actors.models.export import export
from actors.models.loading import load_language_model, load_score_model, load_value_model
from actors.rewards.kinds.model import ModelRewarderConfig
from benchmarks.families.outcome import Outcome, reason

TOLERANCE = 1e-3
"""Of the largest difference, as a share of the largest expected number."""
ON_CPU = {"dtype": "fp32", "gpus": 0}


def _sequences() -> list[Tokens]:
    """Two samples of one prompt and two strangers. Some outrun a tiny model's windows."""
    draw = partial(np.random.default_rng(0).integers, 4, 200, dtype=np.int32)
    shared = draw(11)
    parts = [(shared, draw(26)), (draw(2), draw(3)), (shared, draw(4)), (draw(19), draw(2))]
    return [
        Tokens(np.concatenate([p, r]), len(p), np.arange(len(r), dtype=np.int32) + len(p) - 1)
        for p, r in parts
    ]


SEQUENCES = _sequences()


def try_roles(folder: str) -> dict[str, Outcome]:
    """For each role: it works, is refused by `parley check`, or is wrong."""
    policy, reference, critic = (
        kind(model=folder, **ON_CPU) for kind in (PolicyConfig, ReferenceConfig, CriticConfig)
    )
    rm = TrainerConfig(model=folder, **ON_CPU)
    return {
        "policy": _outcome(_try_language_model, "policy", policy),
        "reference": _outcome(_try_language_model, "reference", reference),
        "critic": _outcome(_try_critic, "critic", critic),
        "reward": _outcome(_try_reward_model, "model", rm, ranks=True),
    }


def _outcome(trial: Callable[..., None], role: str, config, ranks: bool = False) -> Outcome:
    try:
        try:
            vocabulary = Vocabulary.load(role, config)
            check_model(role, config, vocabulary, ranks=ranks)
        except InputError as refusal:
            return Outcome("refused", reason(InputError(str(refusal).removeprefix(f"{role}: "))))
        trial(role, config, vocabulary)
    except Exception as error:
        return Outcome("wrong", reason(error))
    return Outcome("works")


def _try_language_model(role: str, config, vocabulary: Vocabulary) -> None:
    ours = load_language_model(role, config, vocab_size=vocabulary.size)
    ours.probe(ours)
    theirs, expected = plain_model(config.model), []
    for sequence in SEQUENCES:
        ids, reads = _row(sequence), torch.tensor(sequence.reads).long()
        logits = theirs(input_ids=ids, use_cache=False).logits[0, reads, : vocabulary.size]
        expected.append(logits.log_softmax(-1).gather(1, ids[0, reads + 1, None])[:, 0])
    logprobs, _ = ours(SEQUENCES)
    _compare(f"{ours.layout_name} log-probs", logprobs, torch.cat(expected))
    if role == "policy":
        _compare_gradients(ours, theirs, logprobs, torch.cat(expected))


def _try_critic(role: str, config, _: Vocabulary) -> None:
    ours = load_value_model(role, config)
    ours.probe(ours)
    theirs = plain_model(config.model)
    hidden = torch.cat([_hidden_states(theirs, s)[s.reads] for s in SEQUENCES])
    values, expected = ours(SEQUENCES), hidden @ ours.head.weight.detach()[0]
    _compare(f"{ours.layout_name} values", values, expected)
    _compare_gradients(ours, theirs, values, expected)


@torch.no_grad()
def _try_reward_model(role: str, config, vocabulary: Vocabulary) -> None:
    """A language model has no head. So it gets one as in `parley rm`, and the export scores."""
    rm = load_score_model(role, config, new_head=True)
    whole = [Tokens(s.ids, s.prompt_length, s.reads[-1:] + 1) for s in SEQUENCES]
    theirs = plain_model(config.model)
    expected = torch.stack([_hidden_states(theirs, s)[-1] for s in whole]) @ rm.head.weight[0]
    with tempfile.TemporaryDirectory() as folder:
        export(rm, vocabulary.tokenizer, Path(folder))
        rewarder = ModelRewarderConfig(model=folder, **ON_CPU)
        check_model("rewards.trained", rewarder)
        ours = load_score_model("rewards.trained", rewarder)
        ours.probe(ours)
        _compare(f"{ours.layout_name} scores", ours(whole), expected)
        if type(theirs.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
            scores = [classifier(input_ids=_row(s), use_cache=False).logits[0] for s in whole]
            _compare("the export's scores in transformers", torch.cat(scores), expected)


def plain_model(folder: str):
    """In the class that saved it, with the attention that is written out in the model's code."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    kind = getattr(transformers, name)
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _row(sequence: Tokens) -> torch.Tensor:
    return torch.tensor(sequence.ids).long()[None]


def _hidden_states(model, sequence: Tokens) -> torch.Tensor:
    """[tokens, width] The first output of the last model inside `model` that finishes."""
    outputs = []
    inner = [m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)]
    hooks = [
        module.register_forward_hook(lambda _, inputs, output: outputs.append(output[0]))
        for module in inner
        if module.get_output_embeddings() is None
    ]
    model(input_ids=_row(sequence), use_cache=False)
    for hook in hooks:
        hook.remove()
    return outputs[-1][0]


def _compare_gradients(ours, theirs, found: torch.Tensor, expected: torch.Tensor) -> None:
    """Of the parameters that both models have, which leaves out only a critic's head."""
    weights = torch.linspace(-1, 2, len(found))
    (found @ weights).backward()
    (expected @ weights).backward()
    pairs = [(ours.pretrained.get_input_embeddings().weight, theirs.get_input_embeddings().weight)]
    own = dict(ours.pretrained.named_parameters())
    pairs += [(own[name], p) for name, p in theirs.named_parameters() if name in own]
    gradients = (
        torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in side])
        for side in zip(*pairs, strict=True)
    )
    _compare(f"{ours.layout_name} gradients", *gradients)


def _compare(what: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    error = ((found - expected).abs().max() / expected.abs().max()).item()
    if not error <= TOLERANCE:
        raise AssertionError(f"{what} are off by {error:.1e} of the largest")
