# Cluster: 1x8xH100
# Tool use: the policy solves GSM8K's word problems with a calculator, in up to six turns. Four GPUs
# sample while four train, up to two steps ahead. It has not run on a GPU.
run: {dir: runs/8b-tools, steps: 200}
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  system: You solve word problems. Use the calculator for all arithmetic.
  prompt_template: "{{ question }}\nEnd with a line that has #### and then the number alone."
  prompts_per_step: 64
  samples_per_prompt: 8
  max_prompt_tokens: 512
policy:
  model: Qwen/Qwen3-8B
  template_args: {enable_thinking: false}
  workers: 4
  zero_stage: 3
  gradient_checkpointing: true
rollout: {engine: vllm, workers: 4, max_new_tokens: 512}
environment: {kind: tools, functions: ["tools.py:calculator"], max_turns: 6, max_tokens: 4096, workers: 4}
rewards:
  correct: {kind: rule, function: math, label_key: answer, workers: 2}
algorithm: {advantage: grpo, kl_coef: 0, minibatches: 2, max_staleness: 2}
eval: {every: 20, rows: 512, temperature: 0}
checkpoint: {every: 20, keep: 2}
