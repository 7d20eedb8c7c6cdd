"""ONNX Runtime's and PyTorch's 4-bit products, on one thread, with the codes and scales of q4_0 weights."""

from functools import partial

import numpy as np

from pyquant import QTensor
from pyquant.core.arrays import Array

from .machine import Run


def _split(w: QTensor) -> tuple[Array, Array]:
    blocks = w.data.reshape(len(w), -1, 18)
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
    return codes, blocks[..., :2].copy().view(np.float16)[..., 0].astype(np.float32)


def onnx_runtime(x: Array, w: QTensor) -> Run:
    """MatMulNBits at accuracy level 4, its fastest, which rounds activations to int8 as we do."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    codes, scales = _split(w)
    stored = {"w": codes[..., ::2] | codes[..., 1::2] << 4, "scales": scales.ravel()}
    settings = {"N": w.shape[0], "K": w.shape[1], "bits": 4, "block_size": 32, "accuracy_level": 4}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *stored], ["y"], domain="com.microsoft", **settings)],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def pytorch(x: Array, w: QTensor) -> Run:
    """The int4 kernel, with the bfloat16 activations that it is tuned for."""
    import torch

    torch.set_num_threads(1)
    codes, scales = map(torch.from_numpy, _split(w))
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.reshape(w.shape).int(), 1)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).bfloat16().contiguous()
    tokens = torch.tensor(x).bfloat16()
    multiply = partial(torch.ops.aten._weight_int4pack_mm_for_cpu, tokens, packed, 32, scales_and_zeros)
    return lambda: multiply().float().numpy()
