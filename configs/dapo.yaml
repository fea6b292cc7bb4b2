# Cluster: 8x8xH100
# DAPO (arXiv 2503.14476) on its own model and data: GRPO with no KL penalty, a higher upper clip,
# dynamic sampling, the token average and the overlong penalty. Every node must see run.dir.
# It has not run on a GPU.
run: {dir: runs/dapo, steps: 300}
data:
  train: {path: BytedTsinghua-SIA/DAPO-Math-17k, split: train}
  eval: {path: BytedTsinghua-SIA/AIME-2024, split: "train[:30]"} # The other rows repeat these.
  prompts_per_step: 512
  samples_per_prompt: 16
  max_prompt_tokens: 2048
  overlong: drop
policy:
  model: Qwen/Qwen2.5-32B
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  zero_stage: 3
  gradient_checkpointing: true
  workers: 64
  group: all
rollout: {engine: vllm, max_new_tokens: 20480, tensor_parallel: 4, workers: 16, group: all}
rewards:
  # DAPO's rewards are -1 and 1. The weight puts these as far apart, which the penalty is sized for.
  correct: {kind: rule, function: math, weight: 2, on_error: drop, workers: 64}
algorithm:
  advantage: grpo
  kl_coef: 0
  clip: 0.2
  clip_high: 0.28
  dual_clip: 10
  drop_ties: true
  loss_average: token
  overlong_penalty: {buffer: 4096, weight: 1.0}
  minibatches: 16
eval: {every: 10, samples_per_prompt: 32, top_p: 0.7}
checkpoint: {every: 10, keep: 2}
