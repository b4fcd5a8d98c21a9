model_revision: main
dtype: bfloat16
attn_implementation: sdpa

output_dir: out
hub_model_id: tiny-grpo
hub_strategy: every_save
push_to_hub: false
use_cpu: true
bf16: true
seed: 42
use_vllm: false
vllm_gpu_memory_utilization: 0.7

reward_funcs: [accuracy, length]
reward_weights: [1.0, 1.0]
num_generations: 2
max_completion_length: 8
learning_rate: 2.0e-05
lr_scheduler_type: cosine
warmup_steps: 0.1
max_steps: -1
num_train_epochs: 1
per_device_train_batch_size: 2
per_device_eval_batch_size: 4
gradient_accumulation_steps: 16
gradient_checkpointing: true
gradient_checkpointing_kwargs: {use_reentrant: false}

log_level: info
logging_strategy: steps
logging_steps: 1
report_to: [tensorboard]
do_eval: true
eval_strategy: steps
eval_steps: 2
# The recipe saves no checkpoints, and the callback acts only on one.
save_strategy: epoch
callbacks: [publish]
