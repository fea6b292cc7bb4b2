# Cluster: 1x8xH100
# PPO on chat prompts, with a Qwen policy, an OLMo critic and a Llama reward model. The engines have
# GPUs of their own, and sample the next step while this one trains. It has not run on a GPU.
run: {dir: runs/8b-apart, steps: 300}
data:
  train: {path: trl-lib/ultrafeedback-prompt, split: train}
  eval: {path: trl-lib/ultrafeedback-prompt, split: test}
  prompts_per_step: 256
  max_prompt_tokens: 1024
  overlong: drop
policy:
  model: Qwen/Qwen3-8B
  template_args: {enable_thinking: false}
  lr: 1.0e-6
  warmup_steps: 10
  gradient_checkpointing: true
  workers: 4
rollout: {engine: vllm, max_new_tokens: 1024, workers: 2}
critic: {model: allenai/OLMo-2-0425-1B-Instruct, lr: 1.0e-5, on_overflow: drop}
reference: {gpus: 0.5}
rewards:
  helpful: {kind: model, model: Skywork/Skywork-Reward-V2-Llama-3.1-8B, normalize: true, gpus: 0.5}
algorithm: {kl_coef: 0.02, minibatches: 2, critic_warmup_steps: 10, max_staleness: 1}
eval: {every: 20, rows: 256}
checkpoint: {every: 20, keep: 2}
