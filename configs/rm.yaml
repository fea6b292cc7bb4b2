# Second of three: `parley sft sft`, `parley rm rm`, `parley train ppo`.
# A NeoX model learns to prefer the helpful reply, and is tested on products that it has not seen.
run: {dir: runs/rm, steps: 40}
data:
  train: data/support-pairs.jsonl
  eval: data/support-pairs-held-out.jsonl
  batch_size: 8
model: EleutherAI/pythia-70m
lr: 2.0e-5
schedule: linear
warmup_steps: 4
dtype: fp32
group: all
eval: {every: 40, rows: 64}
checkpoint: {every: 0, keep: 1}
