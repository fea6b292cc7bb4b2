"""One workload on TRL's PPO trainer. benchmarks/speed.py runs this, with TRL 1.12 on the path."""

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
from trl.experimental.ppo import PPOConfig, PPOTrainer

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


def main(folder: Path) -> None:
    work = json.loads((folder / "work.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(work["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = Dataset.from_dict({"input_ids": tokenizer(work["prompts"])["input_ids"]})
    micro_batch = min(MICRO_BATCH, len(prompts))
    settings = PPOConfig(
        output_dir=str(folder / "trl"),
        total_episodes=len(prompts) * work["steps"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(prompts) // micro_batch,
        num_ppo_epochs=1,
        num_mini_batches=1,
        num_sample_generations=0,
        response_length=work["max_new_tokens"],
        stop_token=None if work["ignore_eos"] else "eos",
        temperature=1.0,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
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
    PPOTrainer(
        args=settings,
        processing_class=tokenizer,
        train_dataset=prompts,
        eval_dataset=prompts,
        callbacks=[Stopwatch(folder / "laps.json")],
        **writers,
        **scorers,
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
