"""Two ways to make one PPO update."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers
from torch import Tensor

from actors.config import PolicyConfig
from actors.models.loading import load_language_model
from actors.models.placement import resolve_dtype
from actors.models.ragged import flat
from actors.rendezvous import World
from actors.training.engine import weights_dtype
from actors.training.trainer import Trainer
from actors.training.world import join
from actors.types.transcript import Floats, Tokens

Step = Callable[[], float]
"""Makes one update, and returns its gradient's norm."""


def surrogate(logprobs: Tensor, advantages: Sequence[Floats]) -> Tensor:
    """PPO's in a step of one update, where nothing is clipped."""
    return -(flat(advantages, logprobs) * (logprobs - logprobs.detach()).exp()).sum()


def parley(
    config: PolicyConfig, batch: list[Tokens], advantages: list[Floats], compiled: bool = False
) -> Step:
    vocab_size = transformers.AutoConfig.from_pretrained(config.model).vocab_size
    model = load_language_model(
        "policy", config, vocab_size=vocab_size, dtype=weights_dtype(config)
    )
    trainer = Trainer("policy", model, config, World())
    for name, module in model.named_modules():
        if compiled and name.endswith(("mlp", "norm")):
            module.forward = torch.compile(module.forward, dynamic=True)

    def loss(indices: list[int], output: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"loss": surrogate(output[0], [advantages[index] for index in indices])}

    return lambda: trainer.optimize([[each] for each in batch], loss, lr_scale=1.0).grad_norm


def plain(config: PolicyConfig, batch: list[Tokens], advantages: list[Floats], rows: int) -> Step:
    """As most training scripts are written: whole rows, SDPA, and logits at every position."""
    import deepspeed

    dtype = resolve_dtype(config.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model, dtype=dtype)
    if config.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    join(World(), config.timeout)
    settings = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": len(batch) // rows,
        "gradient_clipping": config.max_grad_norm,
        "zero_optimization": {"stage": max(config.zero_stage, 1)},
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 12},
    }
    adam = torch.optim.AdamW(model.parameters(), config.lr, weight_decay=0, fused=True)
    engine, *_ = deepspeed.initialize(model=model.train(), optimizer=adam, config=settings)
    prompt = batch[0].prompt_length

    def step() -> float:
        for first in range(0, len(batch), rows):
            ids = torch.from_numpy(np.stack([each.ids for each in batch[first : first + rows]]))
            ids = ids.to(engine.device, torch.long)
            logits = engine(ids, use_cache=False).logits[:, prompt - 1 : -1].float()
            logprobs = logits.log_softmax(-1).gather(2, ids[:, prompt:, None]).flatten()
            loss = surrogate(logprobs, advantages[first : first + rows])
            engine.backward(loss, scale_wrt_gas=False)
            engine.step()
        return float(engine.get_global_grad_norm())

    return step
