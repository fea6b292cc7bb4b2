# Cluster: 4x8xH100
# GRPO on competition maths, with no KL penalty and so no reference. The policy is sharded over all
# 32 GPUs, and takes turns with one engine on each node. The model is gated: set HF_TOKEN.
# Add checkpoint.uri=s3://BUCKET/RUN, unless every node sees run.dir. It has not run on a GPU.
run: {dir: runs/70b-four-nodes, steps: 300}
data:
  train: {path: agentica-org/DeepScaleR-Preview-Dataset, split: train}
  eval: {path: HuggingFaceH4/MATH-500, split: test}
  prompt_template: '{{ problem }} Reason step by step, and put the final answer in \boxed{}.'
  prompts_per_step: 128
  samples_per_prompt: 8
  max_prompt_tokens: 1024
  overlong: drop
policy:
  model: meta-llama/Llama-3.3-70B-Instruct
  lr: 1.0e-6
  warmup_steps: 10
  zero_stage: 3
  gradient_checkpointing: true
  workers: 32
  group: all
rollout: {engine: vllm, max_new_tokens: 8192, tensor_parallel: 8, workers: 4, group: all}
rewards:
  correct: {kind: rule, function: math, label_key: answer, on_error: drop, workers: 32}
algorithm: {advantage: grpo, kl_coef: 0, clip_high: 0.28, minibatches: 4}
eval: {every: 20, rows: 500}
checkpoint: {every: 20, keep: 2}
