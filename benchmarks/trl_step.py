"""One workload on TRL. benchmarks/speed.py runs this, with the right release of TRL on the path."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

MICRO_BATCH = 8


class Stopwatch(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.laps: list[float] = []
        self.last = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        now = time.perf_counter()
        self.laps.append(now - self.last)
        self.last = now
        self.path.write_text(json.dumps(self.laps))


def ppo(work: dict[str, Any], common: dict[str, Any]) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(work["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ids = tokenizer(work["prompts"] * work["samples"])["input_ids"]
    prompts = Dataset.from_dict({"input_ids": ids})
    settings = PPOConfig(
        total_episodes=len(prompts) * work["steps"],
        num_ppo_epochs=1,
        num_mini_batches=1,
        num_sample_generations=0,
        response_length=work["max_new_tokens"],
        stop_token=None if work["ignore_eos"] else "eos",
        **common,
    )
    writers = {
        role: AutoModelForCausalLM.from_pretrained(work["model"], dtype=torch.float32)
        for role in ("model", "ref_model")
    }
    scorers = {
        role: AutoModelForSequenceClassification.from_pretrained(
            work["reward"], dtype=torch.float32
        )
        for role in ("reward_model", "value_model")
    }
    return PPOTrainer(
        args=settings,
        processing_class=tokenizer,
        train_dataset=prompts,
        eval_dataset=prompts,
        **writers,
        **scorers,
    )


def grpo(work: dict[str, Any], common: dict[str, Any]) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    def characters(completions: list[str], **_: Any) -> list[float]:
        return list(map(float, map(len, completions)))

    settings = GRPOConfig(
        max_steps=work["steps"],
        num_generations=work["samples"],
        max_completion_length=work["max_new_tokens"],
        generation_kwargs={"min_new_tokens": work["max_new_tokens"] * work["ignore_eos"]},
        beta=work["kl_coef"],
        disable_dropout=True,
        **common,
    )
    prompts = Dataset.from_dict({"prompt": work["prompts"]})
    return GRPOTrainer(work["model"], characters, settings, prompts)


def main(folder: Path) -> None:
    work = json.loads((folder / "work.json").read_text())
    sequences = len(work["prompts"]) * work["samples"]
    micro_batch = min(MICRO_BATCH, sequences)
    common = {
        "output_dir": str(folder / "trl"),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences // micro_batch,
        "temperature": 1.0,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
    }
    trainer = (ppo if work["ppo"] else grpo)(work, common)
    trainer.add_callback(Stopwatch(folder / "laps.json"))
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
