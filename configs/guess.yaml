# A game for a laptop: guess a number from 1 to 7 in three turns, told "higher" or "lower".
# The policy starts from random weights. Without using the feedback it could win 3 games in 7.
run: {dir: runs/guess, steps: 200}
data: {train: data/guess.txt, prompts_per_step: 8, samples_per_prompt: 8}
policy: {model: ./data/guesser, lr: 1.0e-3, dtype: fp32, gpus: 0}
rollout: {engine: transformers, max_new_tokens: 1, ignore_eos: true, gpus: 0}
environment: {kind: gym, factory: "guess.py:Guess", max_turns: 3}
algorithm: {advantage: grpo, kl_coef: 0}
checkpoint: {every: 50, keep: 1}
