"""The XLA options with which the package compiles, for the callers' own `jax.jit` too."""

# Autotuning takes most of a compilation, and at full precision cuBLAS is as fast as Triton.
# Add no option without comparing results against XLA's defaults on a GPU: `WHILE` in
# xla_gpu_enable_command_buffer, for one, makes an H100 compute wrong values.
GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

# In JAX 0.12.2, YNNPACK's fused reductions compute wrong values: `jax.vmap` of Neal's funnel over
# 4,096 particles is off by up to 9 nats. This leaves it the matrix products alone, at no cost.
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
