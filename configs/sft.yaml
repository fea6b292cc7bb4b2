# First of three: `parley sft sft`, `parley rm rm`, `parley train ppo`.
# A GPT-2 model learns to answer customers, sometimes helpfully and mostly not.
run: {dir: runs/sft, steps: 30}
data:
  train: data/support-replies.jsonl
  eval: data/support-replies-held-out.jsonl
  batch_size: 12
model: distilbert/distilgpt2
lr: 3.0e-4
schedule: linear
warmup_steps: 2
dtype: fp32
group: all
eval: {every: 30, rows: 32}
checkpoint: {every: 0, keep: 1}
