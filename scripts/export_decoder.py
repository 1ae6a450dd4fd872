"""Write SmolLM2 in the form in which decoders are published, with onnxruntime's fused operators.

Usage: export_decoder.py FOLDER. Writes smollm2.fused.onnx in float32, and smollm2.int4.onnx, which
onnxruntime's own tool quantizes from it, unless they exist. It needs no PyTorch.
"""

import json
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import onnx
import safetensors
from onnx import TensorProto, helper, numpy_helper

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MICROSOFT = "com.microsoft"


def pretrained():
    """The configuration, and the weights in float32."""
    config, weights = (
        Path(huggingface_hub.hf_hub_download(REPOSITORY, name)).read_bytes()
        for name in ("config.json", "model.safetensors")
    )
    return json.loads(config), {
        name: np.frombuffer(x["data"], ml_dtypes.bfloat16).reshape(x["shape"]).astype(np.float32)
        for name, x in safetensors.deserialize(weights)
    }


class Llama:
    """The graph of a decoder of that family whose output layer is its table of embeddings."""

    def __init__(self, config, weights):
        self.config, self.weights, self.nodes, self.constants = config, weights, [], {}
        self.heads, self.groups = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = config["hidden_size"] // self.heads

    def add(self, op, inputs, outputs, **attributes):
        """Names are separated by spaces. A node is named after its first output."""
        first = outputs.split()[0]
        name = f"/{first.replace('.', '/')}/{op}"
        self.nodes.append(
            helper.make_node(op, inputs.split(" "), outputs.split(" "), name, **attributes)
        )
        return first

    def constant(self, name, value=None):
        self.constants[name] = self.weights[name] if value is None else value
        return name

    def linear(self, x, name):
        weight = self.constant(f"{name}.weight", self.weights[f"{name}.weight"].T)
        return self.add("MatMul", f"{x} {weight}", name)

    def norm(self, residual, update, name):
        """The normalized sum, and the sum."""
        gain, epsilon = self.constant(f"{name}.weight"), self.config["rms_norm_eps"]
        if update is None:
            inputs = f"{residual} {gain}"
            return self.add("SimplifiedLayerNormalization", inputs, name, epsilon=epsilon), residual
        inputs, outputs = f"{residual} {update} {gain}", f"{name}   {name}.sum"
        op = "SkipSimplifiedLayerNormalization"
        return self.add(op, inputs, outputs, domain=MICROSOFT, epsilon=epsilon), f"{name}.sum"

    def lengths_and_angles(self):
        one = self.constant("one", np.int64([1]))
        self.add("ReduceSum", f"attention_mask {one}", "mask.count", keepdims=0)
        self.add("Sub", f"mask.count {one}", "mask.last")
        self.add("Cast", "mask.last", "seqlens_k", to=TensorProto.INT32)
        self.add("Shape", "attention_mask", "mask.shape")
        self.add("Gather", f"mask.shape {self.constant('axis', np.int64(1))}", "mask.length")
        self.add("Cast", "mask.length", "total", to=TensorProto.INT32)
        rates = self.config["rope_theta"] ** -(np.arange(0, self.size, 2) / self.size)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), rates)
        self.constant("cos_cache", np.float32(np.cos(angles)))
        self.constant("sin_cache", np.float32(np.sin(angles)))

    def attention(self, x, name, layer):
        projected = " ".join(self.linear(x, f"{name}.{part}_proj") for part in "qkv")
        past, present = (
            f"{cache}.{layer}.key {cache}.{layer}.value" for cache in ("past_key_values", "present")
        )
        attended = self.add(
            "GroupQueryAttention",
            f"{projected} {past} seqlens_k total cos_cache sin_cache",
            f"{name} {present}",
            domain=MICROSOFT,
            num_heads=self.heads,
            kv_num_heads=self.groups,
            do_rotary=1,
        )
        return self.linear(attended, f"{name}.o_proj")

    def feed_forward(self, x, name):
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        opened = self.add("Sigmoid", gate, f"{name}.opened")
        activation = self.add("Mul", f"{gate} {opened}", f"{name}.activation")
        return self.linear(self.add("Mul", f"{activation} {up}", name), f"{name}.down_proj")

    def model(self):
        self.lengths_and_angles()
        table, layers = "model.embed_tokens.weight", range(self.config["num_hidden_layers"])
        residual, update = self.add("Gather", f"{self.constant(table)} input_ids", "embedded"), None
        for layer in layers:
            name = f"model.layers.{layer}"
            x, residual = self.norm(residual, update, f"{name}.input_layernorm")
            update = self.attention(x, f"{name}.self_attn", layer)
            x, residual = self.norm(residual, update, f"{name}.post_attention_layernorm")
            update = self.feed_forward(x, f"{name}.mlp")
        x, _ = self.norm(residual, update, "model.norm")
        self.add("MatMul", f"{x} {self.constant('head', self.weights[table].T)}", "logits")

        def tensor(name, *shape, dtype=TensorProto.FLOAT):
            return helper.make_tensor_value_info(name, dtype, ["batch", *shape])

        def cache(prefix, length):
            names = (f"{prefix}.{layer}.{part}" for layer in layers for part in ("key", "value"))
            return [tensor(name, self.groups, length, self.size) for name in names]

        inputs = [
            tensor("input_ids", "length", dtype=TensorProto.INT64),
            tensor("attention_mask", "total", dtype=TensorProto.INT64),
            *cache("past_key_values", "past"),
        ]
        outputs = [tensor("logits", "length", len(self.weights[table])), *cache("present", "total")]
        constants = [numpy_helper.from_array(x, name) for name, x in self.constants.items()]
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def in_four_bits(model):
    """Blocks of 32, with activations in int8. The table of embeddings is quantized too."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        model,
        block_size=32,
        is_symmetric=True,
        accuracy_level=4,
        op_types_to_quantize=("MatMul", "Gather"),
        nodes_to_exclude=["/mask/length/Gather"],
    )
    quantizer.process()
    return quantizer.model.model


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    wide, narrow = folder / "smollm2.fused.onnx", folder / "smollm2.int4.onnx"
    makers = {
        wide: lambda: Llama(*pretrained()).model(),
        narrow: lambda: in_four_bits(onnx.load(wide)),
    }
    for path, make in makers.items():
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as partial:
                onnx.save(make(), Path(partial, path.name))
                Path(partial, path.name).replace(path)
            print(path, flush=True)


if __name__ == "__main__":
    main()
