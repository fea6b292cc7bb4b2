# Last of three: `parley sft sft`, `parley rm rm`, `parley train ppo`, all in one folder.
# The GPT-2 policy learns to be helpful from the NeoX reward model, which also starts the critic.
run: {dir: runs/ppo, steps: 15}
data:
  train: data/support-prompts.jsonl
  eval: data/support-prompts-held-out.jsonl
  prompts_per_step: 16
policy: {model: runs/sft/model, lr: 2.0e-5, dtype: fp32, group: all}
rollout: {max_new_tokens: 16, group: all}
reference: {dtype: fp32, group: all}
critic: {model: runs/rm/model, lr: 1.0e-5, dtype: fp32, group: all}
rewards:
  helpful: {kind: model, model: runs/rm/model, dtype: fp32, group: all}
algorithm: {kl_coef: 0.05}
eval: {every: 15, rows: 32}
checkpoint: {every: 0, keep: 1}
