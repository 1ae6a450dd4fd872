"""From kernels to explicit vector LLVM IR, and from there to machine code."""
