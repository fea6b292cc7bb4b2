# 8 prompts whose responses end by themselves, or at 512 tokens, and one model in every role.
# benchmarks/speed.py runs it, and makes the reward model: the policy under a random head.
run: {dir: runs/bench/long, steps: 4}
data:
  train: [{path: openai/gsm8k, subset: main, split: test}]
  prompt_key: question
  prompts_per_step: 8
  shuffle: false
policy: {model: distilbert/distilgpt2, dtype: fp32, zero_stage: 0, group: all}
rollout: {engine: vllm, max_new_tokens: 512, group: all}
reference: {dtype: fp32, group: all}
critic: {dtype: fp32, zero_stage: 0, group: all}
rewards:
  random: {kind: model, model: runs/bench/reward, dtype: fp32, group: all}
checkpoint: {every: 0}
