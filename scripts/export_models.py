"""Export the real models that the slow tests run, with both of PyTorch's exporters.

Usage: export_models.py FOLDER [NAME...]. Writes NAME.EXPORTER.onnx, unless it is there already.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

TOKENS = {
    "input_ids": torch.randint(100, 20_000, (2, 9)),
    "attention_mask": torch.ones(2, 9, dtype=torch.int64),
}
IMAGES = {"pixel_values": torch.randn(2, 3, 224, 224)}
SPECTROGRAMS = {"input_features": torch.randn(2, 80, 3000)}

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", TOKENS),
    "t5-small": ("google-t5/t5-small", "T5EncoderModel", TOKENS),
    "flan-t5-small": ("google/flan-t5-small", "T5EncoderModel", TOKENS),
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", IMAGES),
    "dinov2-small": ("facebook/dinov2-small", "AutoModel", IMAGES),
    "whisper-tiny": ("openai/whisper-tiny", "WhisperModel", SPECTROGRAMS),
}


class FirstOutput(torch.nn.Module):
    """Takes a model's inputs by position, and returns one tensor."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, first, second=None):
        return self.model(**dict(zip(self.names, (first, second), strict=False)))[0]


def export(name, exporter, path):
    repository, class_name, inputs = MODELS[name]
    model = getattr(transformers, class_name).from_pretrained(
        repository, attn_implementation="eager"
    )
    model.config.use_cache = False
    model = FirstOutput(model.encoder if name == "whisper-tiny" else model, list(inputs)).eval()
    axes = {0: "batch", 1: "length"} if inputs is TOKENS else {0: "batch"}
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": [axes] * len(inputs), "verbose": False}
    else:
        options = {
            "dynamo": False,
            "dynamic_axes": dict.fromkeys(inputs, axes),
            "opset_version": 17,
        }
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, torch.no_grad():
        partial = Path(folder, path.name)
        names = {"input_names": list(inputs), "output_names": ["output"]}
        torch.onnx.export(model, tuple(inputs.values()), partial, **names, **options)
        for file in sorted(Path(folder).iterdir(), reverse=True):  # The model after its data.
            file.replace(path.with_name(file.name))


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or MODELS:
        for exporter in ("torchscript", "dynamo"):
            path = folder / f"{name}.{exporter}.onnx"
            if not path.exists():
                export(name, exporter, path)
                print(path, flush=True)


if __name__ == "__main__":
    main()
