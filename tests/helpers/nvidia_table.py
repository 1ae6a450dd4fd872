"""The combinations of types that NVIDIA's manuals allow, written apart from the product's table."""

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
HALVES = ("bfloat16", "float16")

# (the two operands, compute type): (the results, the least compute capability)
CUBLAS = {
    ("bfloat16", "bfloat16", "32F"): (["bfloat16", "float32"], 80),
    ("float16", "float16", "32F"): (["float16", "float32"], 50),
    ("float16", "float16", "16F"): (["float16"], 53),
    ("float32", "float32", "32F"): (["float32"], 50),
    ("float32", "float32", "32F_FAST_16F"): (["float32"], 70),
    ("float32", "float32", "32F_FAST_16BF"): (["float32"], 80),
    ("float32", "float32", "32F_FAST_TF32"): (["float32"], 80),
    ("float64", "float64", "64F"): (["float64"], 50),
    ("int8", "int8", "32I"): (["int32"], 61),
    ("int8", "int8", "32F"): (["float32"], 61),
}
CUBLAS_LT = {
    (*pair, "32F"): ([*HALVES, "float32"], 89)
    for pair in [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)]
}
CUDNN = {
    ("bfloat16", "bfloat16", "32F"): (["bfloat16"], 80),
    ("float16", "float16", "32F"): (["float16"], 50),
    ("float32", "float32", "32F"): (["float32"], 50),
    ("float32", "float32", "TF32"): (["float32"], 80),
    ("float64", "float64", "64F"): (["float64"], 50),
}


def admits(engine, a, b, result, compute, capability):
    table = {"cuBLAS": CUBLAS, "cuBLASLt": CUBLAS_LT, "cuDNN": CUDNN}[engine]
    results, least = table.get((a, b, compute), ([], 0))
    return result in results and capability >= least
