"""GPUs: one schedule, one kernel emitter and one executable, over CUDA and OpenCL."""
