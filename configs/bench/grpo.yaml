# GRPO on 8 prompts with four responses of exactly 32 tokens each, whose length is their reward.
# benchmarks/speed.py runs it.
run: {dir: runs/bench/grpo, steps: 4}
data:
  train: [{path: openai/gsm8k, subset: main, split: test}]
  prompt_key: question
  prompts_per_step: 8
  samples_per_prompt: 4
  shuffle: false
policy: {model: distilbert/distilgpt2, dtype: fp32, zero_stage: 0, group: all}
rollout: {engine: vllm, max_new_tokens: 32, ignore_eos: true, engine_args: {block_size: 32}, group: all}
reference: {dtype: fp32, group: all}
rewards:
  length: {kind: rule, function: length, workers: 1, group: all}
algorithm: {advantage: grpo, kl_coef: 0.02, kl_estimator: k3}
checkpoint: {every: 0}
