"""PyTorch modules: a narrowed one against PyTorch's own bf16, and the time for a verdict."""

import copy
import os
import subprocess
import sys
import tempfile

import torch
import transformers

import narrowcast as nc
from benchmarks.harness import compare
from narrowcast.support.threads import thread_count

_VERIFY = """
import time, narrowcast as nc, torch, transformers
encoder = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small")
start = time.perf_counter()
report = nc.verify(encoder, torch.tensor([[7102, 1]]), "f16", autocast=True)
assert report.findings[0].layer.endswith("wo")
print(time.perf_counter() - start)
"""


@torch.no_grad()
def bert():
    torch.manual_seed(0)
    torch.set_num_threads(thread_count())
    wide = transformers.BertModel(transformers.BertConfig()).eval()
    narrow, theirs = nc.narrow(wide, "bf16"), copy.deepcopy(wide).bfloat16()
    for shape in ((1, 16), (1, 128), (8, 128)):
        ids = torch.randint(1000, 20000, shape)
        compare(
            f"BERT-base in bf16, {shape[0]}x{shape[1]}",
            lambda ids=ids: narrow(ids)[0],
            {"PyTorch bf16": lambda ids=ids: theirs(ids)[0]},
            wide(ids)[0].numpy(),
            tolerance=0.03,
            mark=3,
        )


def diagnosis():
    with tempfile.TemporaryDirectory() as cache:
        cold = os.environ | {"NARROWCAST_CACHE_DIR": cache}
        run = subprocess.run(
            [sys.executable, "-c", _VERIFY], env=cold, capture_output=True, check=True
        )
    print(f"verify of flan-t5-small's encoder, cold: {float(run.stdout):.1f} s (mark 30)")
