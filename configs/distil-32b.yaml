# Cluster: 1x8xH100
# On-policy distillation across families: a 32B Qwen teaches a 1B OLMo to answer maths problems.
# The teacher is told the final answer, and the student is not. It has not run on a GPU.
run: {dir: runs/distil-32b, steps: 200}
data:
  train: {path: agentica-org/DeepScaleR-Preview-Dataset, split: train}
  eval: {path: HuggingFaceH4/MATH-500, split: test}
  prompt_template: '{{ problem }} Reason step by step, and put the final answer in \boxed{}.'
  prompts_per_step: 256
  max_prompt_tokens: 1024
  overlong: drop
policy: {model: allenai/OLMo-2-0425-1B-Instruct, lr: 5.0e-6, warmup_steps: 10, workers: 2}
rollout: {engine: vllm, max_new_tokens: 2048, workers: 2}
teachers:
  qwen:
    model: Qwen/Qwen3-32B
    template_args: {enable_thinking: false}
    prompt_template: '{{ prompt }} (The answer is {{ answer }}. Derive it, and do not cite this.)'
    workers: 4
algorithm: {max_staleness: 1}
eval: {every: 20, rows: 500}
checkpoint: {every: 20, keep: 2}
