run: {dir: run, steps: 2}
data: {train: prompts.txt, prompts_per_step: 4}
policy: {model: model, lr: 0.01, eps: 1.0e-4, dtype: fp32, gpus: 0}
critic: {lr: 0.01, eps: 1.0e-4, dtype: fp32, gpus: 0}
reference: {dtype: fp32, gpus: 0}
rollout: {engine: transformers, max_new_tokens: 6, gpus: 0}
rewards:
  letters: {kind: rule, function: "rules.py:letters", normalize: true}
algorithm: {kl_target: 1.0, kl_horizon: 16, max_staleness: 1}
