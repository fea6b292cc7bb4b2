"""The credit rule's settings, on two toys: `python -m benchmarks.teachers.toy [short|long]`.

The teacher is a Markov chain over its own tokens, written into a model's weights. It merges `bc`
and `de`. The student merges `ab` and `cd`, so it can split a text in several ways, and it has a
control token that spells nothing. The short toy has 32 texts, and the KL is exact. The long one
goes round the alphabet, for about 100 tokens.
"""

import argparse
import math
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.runs import InProcess

LETTERS, PROMPT, END = "abcde", ":", "</s>"
TEACHER_MERGES, STUDENT_MERGES = [("b", "c"), ("d", "e")], [("a", "b"), ("c", "d")]
MOST_ACTIONS = {"short": 6, "long": 128}
STEPS = {"short": 240, "long": 30}
_WIDTH = 32


def _save(folder, alphabet, merges, byte_level, seed=0):
    pieces = [END, "<x>", *alphabet, *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.decoder = decoders.ByteLevel() if byte_level else decoders.Fuse()
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, additional_special_tokens=["<x>"]
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(pieces),
        hidden_size=_WIDTH,
        intermediate_size=_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=512,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=0,
    )
    return tokenizer, transformers.LlamaForCausalLM(config)


class Toy:
    def __init__(self, folder: Path, size: str, seed: int = 0) -> None:
        self.folder, self.size, self.seed = folder, size, seed
        own, student = _save(folder / "student", [PROMPT, *LETTERS], STUDENT_MERGES, False, seed)
        self._pretrain(student, own.get_vocab())
        student.save_pretrained(folder / "student")
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self._tokenizer, teacher = _save(folder / "teacher", alphabet, TEACHER_MERGES, True)
        self._states, self._table = self._chain(self._tokenizer.get_vocab())
        with torch.no_grad():
            for parameter in teacher.model.layers.parameters():
                parameter.zero_()
            teacher.model.embed_tokens.weight.copy_(torch.eye(_WIDTH)[self._states])
            teacher.lm_head.weight.copy_(torch.tensor(self._table.T) / math.sqrt(_WIDTH))
        teacher.save_pretrained(folder / "teacher")
        (folder / "prompts.txt").write_text(PROMPT)

    def _ahead(self, token):
        """The letters that may follow."""
        at = LETTERS.find(token[-1]) + 1
        return (LETTERS * 2)[at : at + 3] if self.size == "long" else LETTERS[at:]

    def _pretrain(self, student, ids):
        """To choose evenly among the tokens that may follow, and now and then its control token.

        From random weights, this KL would drop some texts for good before it had seen them end.
        """
        random, tokens = np.random.default_rng(self.seed), [*LETTERS, *map("".join, STUDENT_MERGES)]
        table = np.zeros((len(ids), len(ids)))
        for token in (PROMPT, *tokens):
            table[ids[token], [ids[t] for t in tokens if t[0] in self._ahead(token)]] = 1
        table[:, ids[END]] = 1 if self.size == "short" else 0.02
        table[:, ids["<x>"]] = 0.05
        table[ids["<x>"]] = table[ids[PROMPT]]
        table /= table.sum(1, keepdims=True)
        optimizer = torch.optim.Adam(student.parameters(), 0.01)
        for _ in range(40):
            shown = torch.tensor(random.integers(1, len(ids), (16, 12)))
            shown[:, 0] = ids[PROMPT]
            loss = -(torch.tensor(table)[shown] * student(shown).logits.log_softmax(-1)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def _chain(self, ids):
        """[tokens] The state that each leads to. [states, tokens] The next one's log-prob."""
        random, tokens = np.random.default_rng(0), [*LETTERS, *map("".join, TEACHER_MERGES)]
        states, table = np.zeros(len(ids), int), np.full((_WIDTH, len(ids)), 1e-9)
        table[:, [ids[each] for each in (*tokens, PROMPT, END)]] = 1e-5
        for state, token in enumerate([PROMPT, *tokens], 1):
            states[ids[token]] = state
            following = [t for t in tokens if t[0] in self._ahead(token)]
            # Its tokenizer would have merged these, so all its probability is on usual splits.
            following = [ids[t] for t in following if (token, t[0]) not in TEACHER_MERGES]
            table[state, following] = random.uniform(0.2, 1, len(following))
            table[state, ids[END]] = 0.3 if self.size == "short" else table[state].sum() / 300
        return states, np.log(table / table.sum(1, keepdims=True))

    def settings(self, steps: int, **teacher) -> dict:
        short = self.size == "short"
        prompts = str(self.folder / "prompts.txt")
        run = tempfile.mkdtemp(dir=self.folder)
        return {
            "run": {"dir": run, "steps": steps, "seed": self.seed}
            | {"logged_samples": 0, "inspected_samples": 0},
            "data": {"train": prompts, "eval": None if short else prompts, "prompts_per_step": 1}
            | {"samples_per_prompt": 64 if short else 8},
            "policy": {"model": str(self.folder / "student"), "lr": 0.005, "schedule": "linear"}
            | {"betas": [0.9, 0.95]},
            "rollout": {"engine": "transformers", "max_new_tokens": MOST_ACTIONS[self.size]},
            "teachers": {"chain": {"model": str(self.folder / "teacher"), **teacher}},
            "checkpoint": {"every": 0},
            **({} if short else {"eval": {"every": steps, "samples_per_prompt": 128}}),
        }

    def logprob(self, text: str, finished: bool) -> float:
        """The teacher's, from the chain itself."""
        ids = self._tokenizer.encode(PROMPT + text) + [0] * finished
        return sum(self._table[self._states[before], after] for before, after in pairwise(ids))

    def kl(self, student: Path) -> float:
        """Between the student's and the teacher's distributions over texts."""
        texts = text_probabilities(student, MOST_ACTIONS[self.size])
        return sum(p * (math.log(p) - self.logprob(*text)) for text, p in texts.items())


@torch.no_grad()
def text_probabilities(folder: Path, most_actions: int) -> dict[tuple[str, bool], float]:
    """By (text, whether it ended), summed over its splits. Those under 1e-10 are left out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    spelled = [tokenizer.decode([n], skip_special_tokens=True) for n in range(len(tokenizer))]
    found = defaultdict(float)
    ids, reached = torch.tensor([tokenizer.encode(PROMPT)]), torch.ones(1, dtype=torch.float64)

    def add(chances, finished):
        for row, chance in zip(ids[:, 1:].tolist(), chances.tolist(), strict=True):
            found["".join(spelled[n] for n in row), finished] += chance

    for _ in range(most_actions):
        chances = reached[:, None] * model(ids).logits[:, -1].double().softmax(-1)
        add(chances[:, 0], finished=True)
        chances[:, 0] = 0
        rows, tokens = torch.nonzero(chances > 1e-10, as_tuple=True)
        ids, reached = torch.cat([ids[rows], tokens[:, None]], 1), chances[rows, tokens]
    add(reached, finished=False)
    return found


def measure(toy: Toy, steps: int, **teacher) -> str:
    run = InProcess(toy.settings(steps, **teacher)).finish()
    if toy.size == "short":
        return f"KL over texts {toy.kl(run.dir / 'policy'):.4f}"
    last = run.lines("evals")[-1]
    return f"KL an action {last['eval/teacher_kl']:.4f}, length {last['eval/length']:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=MOST_ACTIONS, nargs="?", default="short")
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--discounts", type=float, nargs="+", default=[0, 0.5, 0.8, 1])
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    steps = options.steps or STEPS[options.size]
    arms = [{"discount": discount} for discount in options.discounts]
    arms += [{"charge_odd_splits": False}] * (options.size == "short")
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            toy = Toy(Path(folder), options.size, seed)
            if options.size == "short":
                print(f"seed {seed}, at first: {toy.kl(toy.folder / 'student'):.4f}")
            for arm in arms:
                print(f"seed {seed}, {arm}: {measure(toy, steps, **arm)}", flush=True)


if __name__ == "__main__":
    main()
