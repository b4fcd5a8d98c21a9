dtype: null
dataset_mixture:
  datasets:
    - {id: data, split: train, columns: [chosen, rejected]}
    - {id: data, split: test, columns: [chosen, rejected]}
  test_split_size: 4
  seed: 0
dataset_num_proc: 2

output_dir: out
hub_model_id: tiny-dpo
push_to_hub: false
use_cpu: true
bf16: true
seed: 42

beta: 0.01
max_length: 1024
optim: adamw_torch
learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_steps: 0.1
num_train_epochs: 1
per_device_train_batch_size: 8
per_device_eval_batch_size: 8
gradient_accumulation_steps: 2
gradient_checkpointing: true
gradient_checkpointing_kwargs: {use_reentrant: false}

log_level: info
logging_steps: 1
do_eval: true
eval_strategy: steps
eval_steps: 1
save_strategy: steps
save_steps: 1
save_total_limit: 1
