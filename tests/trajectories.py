"""Trajectories that no engine sampled."""

import numpy as np

from actors.training.loss_input import LossInput
from actors.types.sample import Sample
from actors.types.spans import Spans
from actors.types.trajectory import Key, ReferenceLogprobs, Trajectory
from actors.types.transcript import Row, Transcript
from orchestrator.algorithm import advantages


def trajectory(transcript=1, *, step=1, group=0, logprobs=None, reference=None, **fields):
    """Of a transcript, or of that many actions that spell nothing.

    Lists become arrays. `reference` is the log-probs of one with the policy's vocabulary.
    """
    if isinstance(transcript, int):
        transcript = Transcript(Row("p"), b"", action_ids=np.zeros(transcript, np.int32))
    actions = len(transcript.action_ids)
    if reference is not None:
        reference = ReferenceLogprobs(np.array(reference, np.float32), Spans.identity(actions), {})
    return Trajectory(
        Key(step, group, 0),
        transcript,
        np.array([0] * actions if logprobs is None else logprobs, np.float32),
        np.full(actions, step - 1, np.int32),
        reference=reference,
        **{k: np.array(v, np.float32) if isinstance(v, list) else v for k, v in fields.items()},
    )


def record_of(made):
    """The driver's."""
    return Sample.of(made)._replace(reward=made.reward)


def sample(*arguments, **fields):
    return record_of(trajectory(*arguments, **fields))


def with_advantages(batch, kl_coef, config):
    """Of a whole step."""
    whitening = advantages.Whitening()
    if advantages.whitens(config):
        whitening = whitening.of(advantages.moments(batch, kl_coef, config), batch, config)
    return advantages.with_advantages(batch, kl_coef, config, whitening)


def response(logprobs, old_logprobs, advantages):
    """What a policy loss is given, from tensors."""
    return LossInput(
        logprobs=logprobs,
        entropy=0 * logprobs,
        old_logprobs=old_logprobs,
        sampler_logprobs=old_logprobs,
        reference_logprobs=None,
        advantages=advantages,
        reward=0.0,
        row=Row("p"),
    )
