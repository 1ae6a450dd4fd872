import sys

from benchmarks import (
    elementwise,
    gradients,
    language,
    latency,
    lengths,
    models,
    modules,
    order,
    products,
    selection,
)
from narrowcast.support.threads import thread_count
from narrowcast.targets import host

SECTIONS = {
    "casts": elementwise.casts,
    "chains": elementwise.chains,
    "custom": elementwise.custom_formats,
    "functions": elementwise.functions,
    "transposed": elementwise.transposed,
    "selection": selection.selection,
    "matmul": products.matmul,
    "matvec": products.matrix_vector,
    "units": products.matrix_units,
    "gradient": gradients.network_gradient,
    "loop": gradients.compensated_sum,
    "minilm": models.minilm,
    "models": models.larger_models,
    "mobilenet": models.mobilenet,
    "bert": modules.bert,
    "diagnosis": modules.diagnosis,
    "language": language.smollm2,
    "calls": latency.calls,
    "start": latency.start,
    "model-start": latency.model_start,
    "lengths": lengths.new_lengths,
    "decoding": lengths.decoding,
    "scaling": latency.scaling,
}
ON_REQUEST = {"order": order.written_order}

known = SECTIONS | ON_REQUEST
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"expected sections among {', '.join(known)}; got {', '.join(unknown)}")
print(f"{host().cpu}, {host().vector_bytes * 8}-bit vectors, {thread_count()} threads")
for name in sys.argv[1:] or SECTIONS:
    known[name]()
