"""onnxruntime's own converters, each as a function from one file to another."""

from types import SimpleNamespace

import onnx
import tools


def to_float16(**options):
    def convert(source, destination, feeds):
        tool = tools.module("onnxruntime.transformers.float16")
        onnx.save(tool.convert_float_to_float16(onnx.load(source), **options), destination)

    return convert


def quantized_dynamically(weights="QInt8", **options):
    def convert(source, destination, feeds):
        tool = tools.module("onnxruntime.quantization")
        tool.quantize_dynamic(source, destination, weight_type=tool.QuantType[weights], **options)

    return convert


def quantized_statically(form, activations="QUInt8", weights="QUInt8", **options):
    def convert(source, destination, feeds):
        tool, samples = tools.module("onnxruntime.quantization"), iter([feeds])
        tool.quantize_static(
            source,
            destination,
            SimpleNamespace(get_next=lambda: next(samples, None)),
            quant_format=tool.QuantFormat[form],
            activation_type=tool.QuantType[activations],
            weight_type=tool.QuantType[weights],
            **options,
        )

    return convert


def with_packed_weights(form="QOperator", **options):
    def convert(source, destination, feeds):
        tool = tools.module("onnxruntime.quantization.matmul_nbits_quantizer")
        quantizer = tool.MatMulNBitsQuantizer(
            onnx.load(source), quant_format=tool.QuantFormat[form], **options
        )
        quantizer.process()
        onnx.save(quantizer.model.model, destination)

    return convert


def with_coded_weights(quant_type):
    def convert(source, destination, feeds):
        tool = tools.module("onnxruntime.quantization.matmul_bnb4_quantizer")
        quantizer = tool.MatMulBnb4Quantizer(onnx.load(source), quant_type, block_size=64)
        quantizer.process()
        onnx.save(quantizer.model.model, destination)

    return convert


def literally(source, feeds):
    """onnxruntime's outputs without its fusions, some of which change the arithmetic."""
    onnxruntime = tools.module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Without VNNI, its products of uint8 and int8 otherwise saturate in 16 bits.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(source, options).run(None, feeds)
