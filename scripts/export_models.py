"""Export the real models that the slow tests run, with PyTorch's exporters.

Usage: export_models.py FOLDER [NAME[.EXPORTER]...]. Writes NAME.EXPORTER.onnx, unless it exists.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import safetensors.torch
import torch
import transformers

TEXT = {0: "batch", 1: "length"}
TOKENS = {
    "input_ids": (torch.randint(100, 20_000, (2, 9)), TEXT),
    "attention_mask": (torch.ones(2, 9, dtype=torch.int64), TEXT),
}
PAIRS = TOKENS | {"token_type_ids": (torch.zeros(2, 9, dtype=torch.int64), TEXT)}
IMAGES = {"pixel_values": (torch.randn(2, 3, 224, 224), {0: "batch"})}
PHOTOS = {"pixel_values": (torch.randn(1, 3, 320, 416), {2: "height", 3: "width"})}
SPECTROGRAMS = {"input_features": (torch.randn(2, 80, 3000), {0: "batch"})}

CACHE = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
DECODING = {
    "input_ids": TOKENS["input_ids"],
    "attention_mask": (torch.ones(2, 14, dtype=torch.int64), {0: "batch", 1: "total"}),
    "position_ids": (torch.arange(5, 14).repeat(2, 1), TEXT),
} | {f"past_key_values.{x}": (torch.randn(2, 3, 5, 64), {0: "batch", 2: "past"}) for x in CACHE}


class Plain(torch.nn.Module):
    """Takes a model's inputs by position, and returns its first tensors."""

    def __init__(self, model, export):
        super().__init__()
        self.model, self.export = model, export
        model.config.use_cache = False

    def forward(self, *inputs):
        outputs = self.model(**dict(zip(self.export.inputs, inputs, strict=True)))
        return outputs[: len(self.export.outputs)]


class Encoder(Plain):
    def __init__(self, model, export):
        super().__init__(model.encoder, export)


class Decoder(Plain):
    """Takes and returns the cache of keys and values, as published exports do."""

    def forward(self, *inputs):
        input_ids, attention_mask, position_ids, *past = inputs
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


class Export(NamedTuple):
    repository: str
    class_name: str
    inputs: dict
    """An example of each, with the names of its free axes."""
    outputs: tuple = ("output",)
    wrapper: type = Plain
    exporters: tuple = ("torchscript", "dynamo")


MODELS = {
    "distilgpt2": Export("distilbert/distilgpt2", "AutoModelForCausalLM", TOKENS),
    "t5-small": Export("google-t5/t5-small", "T5EncoderModel", TOKENS),
    "flan-t5-small": Export("google/flan-t5-small", "T5EncoderModel", TOKENS),
    "resnet-50": Export("microsoft/resnet-50", "AutoModelForImageClassification", IMAGES),
    "dinov2-small": Export("facebook/dinov2-small", "AutoModel", IMAGES),
    "whisper-tiny": Export("openai/whisper-tiny", "WhisperModel", SPECTROGRAMS, wrapper=Encoder),
    "smollm2": Export(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        DECODING,
        ("logits", *(f"present.{x}" for x in CACHE)),
        Decoder,
    ),
    "detr": Export(
        "facebook/detr-resnet-50",
        "AutoModelForObjectDetection",
        PHOTOS,
        ("logits", "pred_boxes"),
        exporters=("torchscript",),
    ),
    "reranker": Export(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        PAIRS,
        ("logits",),
        exporters=("torchscript",),
    ),
}


FROM_TIMM = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def pretrained(export):
    load = getattr(transformers, export.class_name).from_pretrained
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    if "detr" not in export.repository:
        return load(export.repository, **options)
    # Its backbone is timm's, which needs torchvision. Transformers has the same ResNet.
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model, weights = load(export.repository, backbone_config=backbone, **options), {}
    path = huggingface_hub.hf_hub_download(export.repository, "model.safetensors")
    for name, weight in safetensors.torch.load_file(path).items():
        if name := name.partition("backbone.conv_encoder.model.")[2]:
            for pattern, replacement in FROM_TIMM.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = weight
    model.model.backbone.model.load_state_dict(weights)
    return model


def write(export, exporter, path):
    model = export.wrapper(pretrained(export), export).eval()
    examples, axes = zip(*export.inputs.values(), strict=True)
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": [axes], "verbose": False}
    else:
        named_axes = dict(zip(export.inputs, axes, strict=True))
        options = {"dynamo": False, "dynamic_axes": named_axes, "opset_version": 17}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, torch.no_grad():
        partial = Path(folder, path.name)
        names = {"input_names": list(export.inputs), "output_names": list(export.outputs)}
        torch.onnx.export(model, examples, partial, **names, **options)
        for file in sorted(Path(folder).iterdir(), reverse=True):  # The model after its data.
            file.replace(path.with_name(file.name))


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, _, chosen in (each.partition(".") for each in sys.argv[2:] or MODELS):
        for exporter in [chosen] if chosen else MODELS[name].exporters:
            path = folder / f"{name}.{exporter}.onnx"
            if not path.exists():
                write(MODELS[name], exporter, path)
                print(path, flush=True)


if __name__ == "__main__":
    main()
