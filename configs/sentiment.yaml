# Three vocabularies in one run: a GPT-2 policy learns to write positive text, with a NeoX critic
# and a WordPiece reward model. It runs on a CPU, or on one GPU that the roles share.
run: {dir: runs/sentiment, steps: 25}
data: {train: data/openings.txt, eval: data/openings-held-out.txt, prompts_per_step: 16}
policy: {model: distilbert/distilgpt2, lr: 5.0e-5, dtype: fp32, group: all}
rollout: {max_new_tokens: 16, ignore_eos: true, group: all}
reference: {dtype: fp32, group: all}
critic: {model: EleutherAI/pythia-70m, lr: 3.0e-5, head_lr: 1.0e-4, dtype: fp32, group: all}
rewards:
  sentiment:
    kind: model
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    group: all
algorithm: {kl_coef: 0.02}
checkpoint: {every: 20, keep: 1}
