# On-policy distillation across vocabularies: SmolLM2 teaches a GPT-2 policy. There is no reward,
# no critic and no reference.
run: {dir: runs/distil, steps: 20}
data: {train: data/openings.txt, eval: data/openings-held-out.txt, prompts_per_step: 12}
policy: {model: distilbert/distilgpt2, lr: 5.0e-5, dtype: fp32, group: all}
rollout: {max_new_tokens: 20, group: all}
teachers:
  smol: {model: HuggingFaceTB/SmolLM2-135M, dtype: fp32, group: all}
eval: {every: 20, samples_per_prompt: 4}
checkpoint: {every: 20, keep: 1}
