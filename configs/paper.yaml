# The paper's setting: Qwen2-VL-7B-Instruct on one large GPU.
# The defaults in vldac_lib/config.py are the paper's values, so this preset overrides nothing.
