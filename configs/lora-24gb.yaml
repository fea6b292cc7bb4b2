# Cluster: 1x1x24GB
# GRPO with LoRA on GSM8K. The engine and the policy take turns on the GPU, and the policy without
# its adapters is the reference. It has not run on a GPU.
run: {dir: runs/lora-24gb, steps: 300}
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  prompt_template: "{{ question }}\nEnd with a line that has #### and then the number alone."
  prompts_per_step: 16
  samples_per_prompt: 8
  max_prompt_tokens: 512
policy:
  model: Qwen/Qwen3-4B-Instruct-2507
  lr: 1.0e-5
  lora: {rank: 16}
  gradient_checkpointing: true
  group: all
rollout: {engine: vllm, max_new_tokens: 1024, group: all}
reference: {share_policy: true}
rewards:
  correct: {kind: rule, function: math, label_key: answer, workers: 2}
algorithm: {advantage: grpo, kl_coef: 0.001, kl_estimator: k3}
eval: {every: 25, rows: 256}
checkpoint: {every: 25, keep: 2}
