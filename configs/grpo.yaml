# GRPO with a built-in rule, and so with no critic and no reward model: a GPT-2 policy learns
# to join clauses with a conjunction.
run: {dir: runs/grpo, steps: 20}
data: {train: data/openings.txt, prompts_per_step: 4, samples_per_prompt: 6}
policy: {model: distilbert/distilgpt2, lr: 5.0e-5, dtype: fp32, group: all}
rollout: {max_new_tokens: 16, ignore_eos: true, group: all}
reference: {dtype: fp32, group: all}
rewards:
  joined:
    kind: rule
    function: regex
    args: {pattern: '\b(because|since|as|so|but)\b'}
    group: all
algorithm: {advantage: grpo, kl_coef: 0.02, kl_estimator: k3}
checkpoint: {every: 20, keep: 1}
