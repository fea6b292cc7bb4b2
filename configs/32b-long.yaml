# Cluster: 2x8xH100
# GRPO on competition maths, with thinking of up to 32,768 tokens. Four GPUs split each sequence in
# training. The reference keeps nothing for a backward pass, so it reads a whole one on one GPU.
# Add checkpoint.uri=s3://BUCKET/RUN, unless both nodes see run.dir. It has not run on a GPU.
run: {dir: runs/32b-long, steps: 300}
data:
  train: {path: agentica-org/DeepScaleR-Preview-Dataset, split: train}
  eval: {path: HuggingFaceH4/MATH-500, split: test}
  prompt_template: '{{ problem }} Reason step by step, and put the final answer in \boxed{}.'
  prompts_per_step: 64
  samples_per_prompt: 8
  max_prompt_tokens: 2048
  overlong: drop
policy:
  model: Qwen/Qwen3-32B
  template_args: {enable_thinking: true}
  lr: 1.0e-6
  warmup_steps: 10
  zero_stage: 3
  gradient_checkpointing: true
  sequence_parallel: 4
  workers: 16
  group: all
reference: {workers: 4, group: all}
rollout: {engine: vllm, max_new_tokens: 32768, tensor_parallel: 4, workers: 4, group: all}
rewards:
  correct: {kind: rule, function: math, label_key: answer, on_error: drop, workers: 16}
algorithm: {advantage: grpo, kl_coef: 0.001, kl_estimator: k3, clip_high: 0.28, minibatches: 2}
eval: {every: 20, rows: 500}
checkpoint: {every: 20, keep: 2}
