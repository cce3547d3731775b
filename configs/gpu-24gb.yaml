# The paper's method on a 4B model, for a GPU too small for `paper`.
model: Qwen/Qwen3-VL-4B-Instruct
dtype: bfloat16
gradient_checkpointing: true
micro_batch_tokens: 8192
