# A chat model learns to answer in one cheerful sentence. Its prompts have system messages and earlier
# turns, and neither the critic nor the reward model shares its vocabulary or its template.
run: {dir: runs/chat, steps: 20}
data: {train: data/conversations.jsonl, prompts_per_step: 16}
policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 6.0e-5, group: all}
rollout: {max_new_tokens: 24, stop: [".", "!"], group: all}
reference: {group: all}
critic: {model: EleutherAI/pythia-70m, lr: 3.0e-5, head_lr: 1.0e-4, dtype: fp32, group: all}
rewards:
  sentiment:
    kind: model
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    group: all
algorithm: {kl_coef: 0.02}
checkpoint: {every: 20, keep: 1}
