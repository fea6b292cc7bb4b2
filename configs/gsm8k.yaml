# GRPO on GSM8K's word problems, for two GPUs: one samples, and on the other the policy and the
# reference take turns. It has not been run. For one GPU, add rollout.group=trainer.
run: {dir: runs/gsm8k, steps: 200}
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  system: You solve word problems step by step.
  prompt_template: "{{ question }}\nEnd with a line that has #### and then the number alone."
  prompts_per_step: 64
  samples_per_prompt: 8
  max_prompt_tokens: 512
policy: {model: Qwen/Qwen2.5-1.5B-Instruct, lr: 1.0e-6, gradient_checkpointing: true, group: trainer}
rollout: {engine: vllm, max_new_tokens: 512}
reference: {group: trainer}
rewards:
  correct: {kind: rule, function: math, label_key: answer, workers: 4}
algorithm: {advantage: grpo, kl_coef: 0.001, kl_estimator: k3, minibatches: 2}
eval: {every: 20, rows: 512}
checkpoint: {every: 20, keep: 2}
