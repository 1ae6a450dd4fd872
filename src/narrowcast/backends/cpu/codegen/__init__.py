"""The CPU's kernels and its runner, as explicit vector LLVM IR."""
