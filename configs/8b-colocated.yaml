# Cluster: 1x8xH100
# GRPO on competition maths. The engines, the reference and the policy take turns on all eight GPUs.
# It has not run on a GPU.
run: {dir: runs/8b-colocated, steps: 300}
data:
  train: {path: agentica-org/DeepScaleR-Preview-Dataset, split: train}
  eval: {path: HuggingFaceH4/MATH-500, split: test}
  prompt_template: '{{ problem }} Reason step by step, and put the final answer in \boxed{}.'
  prompts_per_step: 128
  samples_per_prompt: 8
  max_prompt_tokens: 1024
  overlong: drop
policy:
  model: Qwen/Qwen3-8B
  template_args: {enable_thinking: false}
  lr: 1.0e-6
  warmup_steps: 10
  gradient_checkpointing: true
  workers: 8
  group: all
rollout: {engine: vllm, max_new_tokens: 4096, workers: 8, group: all}
reference: {workers: 8, group: all}
rewards:
  correct: {kind: rule, function: math, label_key: answer, on_error: drop, workers: 16}
algorithm: {advantage: grpo, kl_coef: 0.001, kl_estimator: k3, clip_high: 0.28, minibatches: 4}
eval: {every: 20, rows: 500}
checkpoint: {every: 20, keep: 2}
