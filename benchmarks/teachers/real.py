"""The `distil` recipe against SFT on the teacher's own samples, at equal CPU time on one thread.

`python -m benchmarks.teachers.real`. Plain transformers does the measuring.
"""

import json
import tempfile
import time
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import fmean, stdev

import torch
import transformers

from orchestrator.config.loader import load, plain
from orchestrator.config.schema import TrainConfig
from tests.runs import InProcess

CONFIG = load(TrainConfig, "distil", ["rollout.engine=transformers", "checkpoint.every=0"])
TEACHER = CONFIG.teachers["smol"].model
SAMPLES, SFT_LR = 4, 1e-4


class Model:
    def __init__(self, name: str | Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def sample(self, prompts: list[str]) -> list[str]:
        given = self.tokenizer(prompts, padding=True, return_tensors="pt")
        most = CONFIG.rollout.max_new_tokens
        ids = self.model.generate(**given, do_sample=True, top_k=0, max_new_tokens=most)
        new = ids[:, given["input_ids"].shape[1] :]
        return self.tokenizer.batch_decode(new, skip_special_tokens=True)

    @torch.no_grad()
    def logprobs(self, prompts: list[str], texts: list[str]) -> list[float]:
        encode = self.tokenizer.encode
        pairs = [(encode(p), encode(t)) for p, t in zip(prompts, texts, strict=True)]
        longest = max(len(p + t) for p, t in pairs)
        ids = torch.tensor([p + t + [0] * (longest - len(p + t)) for p, t in pairs])
        found = self.model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
        return [
            float(f[len(p) - 1 :][: len(t)].sum()) for f, (p, t) in zip(found, pairs, strict=True)
        ]


def report(name: str, student: Model, teacher: Model) -> None:
    prompts = Path(CONFIG.data.eval).read_text().splitlines()
    torch.manual_seed(0)
    rounds = [student.sample(prompts) for _ in range(SAMPLES)]
    logprobs = [sum(teacher.logprobs(prompts, texts)) for texts in rounds]
    sizes = [len("".join(texts).encode()) for texts in rounds]
    error = stdev(a / b for a, b in zip(logprobs, sizes, strict=True)) / SAMPLES**0.5
    texts = [text for each in rounds for text in each]
    bigrams = [pair for text in texts for pair in pairwise(text.split())]
    print(
        f"{name}: teacher's log-prob a byte {sum(logprobs) / sum(sizes):.3f} ± {error:.3f}, "
        f"distinct word pairs {len(set(bigrams)) / len(bigrams):.3f}, "
        f"distinct samples {len(set(texts))} of {len(texts)}, "
        f"bytes a sample {sum(sizes) / len(texts):.0f}. For example {texts[:3]}",
        flush=True,
    )


def distil(folder: Path) -> tuple[InProcess, float]:
    settings, began = plain(CONFIG), time.process_time()
    settings["run"]["dir"], settings["data"]["eval"] = str(folder / "distil"), None
    return InProcess(settings).finish(), time.process_time() - began


def imitate(
    folder: Path, rival: InProcess, seconds: float, teacher: Model
) -> tuple[InProcess, float]:
    """One pass over as many samples as the time allows, if an update costs what the rival's did."""
    size, began = CONFIG.data.prompts_per_step, time.process_time()
    share = fmean(rival.column("time/role/policy")) / fmean(rival.column("time/step"))
    update = seconds * share / CONFIG.run.steps
    prompts, rows = cycle(Path(CONFIG.data.train).read_text().splitlines()), []
    while time.process_time() - began + len(rows) / size * update < seconds:
        asked = list(islice(prompts, 4 * size))
        pairs = zip(asked, teacher.sample(asked), strict=True)
        rows += [{"prompt": prompt, "response": text} for prompt, text in pairs if text.strip()]
    (data := folder / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "run": {"dir": str(folder / "sft"), "steps": len(rows) // size},
        "data": {"train": str(data), "batch_size": size},
        "checkpoint": {"every": 0},
        # The samples were cut at a length, so they must not teach the student to stop there.
        "model": CONFIG.policy.model,
        "lr": SFT_LR,
        "dtype": "fp32",
        "terminator": "",
    }
    return InProcess(settings, "sft").finish(), time.process_time() - began


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        run, seconds = distil(Path(folder))
        teacher = Model(TEACHER)
        report(f"distilled in {seconds:.0f} s", Model(run.dir / "policy"), teacher)
        run, seconds = imitate(Path(folder), run, seconds, teacher)
        steps = len(run.column("step"))
        report(f"SFT, {steps} steps in {seconds:.0f} s", Model(run.dir / "model"), teacher)
        report("before", Model(CONFIG.policy.model), teacher)
        report("the teacher itself", teacher, teacher)


if __name__ == "__main__":
    main()
