"""Translates one forward pass of a torch module to an ONNX graph with fixed shapes.

`torch.onnx.export` takes 8 seconds or more for each network, which is too slow for every candidate of a
search. This records the ATen operators of one eager call and emits the ONNX nodes that the exporter would.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_OPSET_VERSION = 20
_IR_VERSION = 10


class UnsupportedOperatorError(Exception):
    """The module calls an ATen operator that has no translation here."""


def trace_to_onnx(module: nn.Module, example: Tensor, input_name: str, output_names: Sequence[str]) -> bytes:
    """Return a serialized ONNX model of `module` for inputs of the shape of `example`.

    Raises:
        UnsupportedOperatorError: If `module` calls an operator that cannot be translated.
    """
    graph = _GraphRecorder()
    graph.bind(example, input_name)
    with torch.no_grad(), graph:
        outputs = module(example)
    for output, name in zip(outputs, output_names, strict=True):
        graph.nodes.append(helper.make_node("Identity", [graph.get_name(output)], [name]))
    inputs = [helper.make_tensor_value_info(input_name, TensorProto.FLOAT, example.shape)]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "network", inputs, results, graph.initializers),
        opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())


class _GraphRecorder(TorchDispatchMode):
    """Emits ONNX nodes for the operators that depend on the input. All other results become constants."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Any] = []
        self.initializers: list[TensorProto] = []
        self._values: dict[int, tuple[str, Tensor]] = {}  # Holds each tensor, so that its id stays unique.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(id(leaf) in self._values for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        is_in_place = name.endswith("_")
        if (translate := _TRANSLATORS.get(name.removesuffix("_"))) is None or (
            is_in_place and id(args[0]) not in self._values
        ):
            raise UnsupportedOperatorError(str(func))
        arguments = [
            args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default_value)
            for index, parameter in enumerate(func._schema.arguments)
        ]
        result = func(*args, **kwargs)
        if isinstance(result, list):
            for tensor, value_name in zip(result, translate(self, result, *arguments), strict=True):
                self.bind(tensor, value_name)
            return result
        # Further results, such as a pooling's indices, have no ONNX value.
        primary, *secondary = result if isinstance(result, tuple) else (result,)
        self.bind(primary, translate(self, primary, *arguments))
        for tensor in secondary:
            self.bind(tensor, "")
        return result

    def bind(self, tensor: Tensor, name: str) -> None:
        self._values[id(tensor)] = name, tensor

    def get_name(self, value: Any) -> str:
        """Return the ONNX name of `value`: a name, a traced tensor, or a constant tensor, number or list."""
        if isinstance(value, str):
            return value
        if id(value) in self._values:
            if not (name := self._values[id(value)][0]):
                raise UnsupportedOperatorError("an operator's secondary result is used")
            return name
        if isinstance(value, Tensor):
            array = value.detach().numpy()
        else:
            array = np.array(value, np.int64 if isinstance(value, list | tuple) else np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def emit(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append an ONNX node, and return the name of its output. An input of None is omitted."""
        names = ["" if value is None else self.get_name(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"value{len(self.nodes)}"], **attributes))
        return f"value{len(self.nodes) - 1}"


# A translator receives the graph, the operator's result and every argument of the operator's schema.
# It returns the result's name, or a list of names for a list of tensors.
type _Translator = Callable[..., Any]


def _make_unary(operator: str) -> _Translator:
    return lambda graph, result, values: graph.emit(operator, values)


def _make_binary(operator: str) -> _Translator:
    def translate(graph: _GraphRecorder, result: Tensor, left: Any, right: Any, alpha: Any = 1) -> str:
        if alpha != 1:
            raise UnsupportedOperatorError(f"{operator} with alpha or rounding_mode {alpha!r}")
        return graph.emit(operator, left, right)

    return translate


def _make_reduction(operator: str) -> _Translator:
    def translate(graph: _GraphRecorder, result: Tensor, values: Tensor, *options: Any) -> str:
        if len(options) < 2 or options[0] is None:
            raise UnsupportedOperatorError(f"{operator} without dim")
        axes, keepdim = options[:2]
        return graph.emit(operator, values, [axes] if isinstance(axes, int) else axes, keepdims=int(keepdim))

    return translate


def _expand_sizes(sizes: Sequence[int], values: Tensor) -> list[int]:
    """Return `sizes` with one entry for each spatial axis of `values`."""
    return list(sizes) * ((values.ndim - 2) // len(sizes))


def _translate_reshape(graph: _GraphRecorder, result: Tensor, values: Tensor, *_: Any) -> str:
    return graph.emit("Reshape", values, list(result.shape))


def _translate_transpose(
    graph: _GraphRecorder, result: Tensor, values: Tensor, first: int = 0, second: int = 1
) -> str:
    order = list(range(values.ndim))
    order[first], order[second] = order[second], order[first]
    return graph.emit("Transpose", values, perm=order)


def _translate_slice(
    graph: _GraphRecorder,
    result: Tensor,
    values: Tensor,
    axis: int,
    start: int | None,
    end: int | None,
    step: int,
) -> str:
    start, end, step = slice(start, end, step).indices(values.shape[axis])
    return graph.emit("Slice", values, [start], [end], [axis], [step])


def _translate_split(
    graph: _GraphRecorder, results: list[Tensor], values: Tensor, _: Any, axis: int
) -> list[str]:
    if len(results) == 1:
        return [graph.get_name(values)]
    bounds = accumulate((result.shape[axis] for result in results), initial=0)
    return [graph.emit("Slice", values, [start], [end], [axis]) for start, end in pairwise(bounds)]


def _translate_index(graph: _GraphRecorder, result: Tensor, values: Tensor, indices: list[Any]) -> str:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if len(axes) > 1 or indices[axes[0]].dtype != torch.int64:
        raise UnsupportedOperatorError("indexing with a mask or with several tensors")
    return graph.emit("Gather", values, indices[axes[0]], axis=axes[0])


def _translate_norm(
    graph: _GraphRecorder, result: Tensor, values: Tensor, order: float, *options: Any
) -> str:
    if order != 2:
        raise UnsupportedOperatorError(f"norm of order {order}")
    return str(_make_reduction("ReduceL2")(graph, result, values, *options))


def _translate_convolution(graph: _GraphRecorder, result: Tensor, values: Tensor, *arguments: Any) -> str:
    weight, bias, stride, padding, dilation, is_transposed, _, group_count = arguments
    if is_transposed:
        raise UnsupportedOperatorError("transposed convolution")
    return graph.emit(
        "Conv",
        *(values, weight) if bias is None else (values, weight, bias),
        strides=_expand_sizes(stride, values),
        pads=2 * _expand_sizes(padding, values),
        dilations=_expand_sizes(dilation, values),
        group=group_count,
    )


def _translate_batch_norm(graph: _GraphRecorder, result: Tensor, values: Tensor, *arguments: Any) -> str:
    weight, bias, mean, variance, is_training, _, epsilon = arguments
    if is_training:
        raise UnsupportedOperatorError("batch normalization without running statistics")
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return graph.emit("BatchNormalization", values, weight, bias, mean, variance, epsilon=epsilon)


def _get_window(values: Tensor, kernel: list[int], stride: list[int], padding: list[int]) -> dict[str, Any]:
    return {
        "kernel_shape": _expand_sizes(kernel, values),
        "strides": _expand_sizes(stride or kernel, values),
        "pads": 2 * _expand_sizes(padding, values),
    }


def _translate_max_pool(graph: _GraphRecorder, result: Tensor, values: Tensor, *arguments: Any) -> str:
    *window, dilation, ceil_mode = arguments
    dilations = _expand_sizes(dilation, values)
    return graph.emit(
        "MaxPool", values, **_get_window(values, *window), dilations=dilations, ceil_mode=int(ceil_mode)
    )


def _translate_average_pool(graph: _GraphRecorder, result: Tensor, values: Tensor, *arguments: Any) -> str:
    *window, ceil_mode, count_include_pad, _ = arguments
    options = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    return graph.emit("AveragePool", values, **_get_window(values, *window), **options)


def _translate_pad(
    graph: _GraphRecorder, result: Tensor, values: Tensor, widths: list[int], fill: float
) -> str:
    widths = [*widths, *[0] * (2 * values.ndim - len(widths))]  # torch lists the last axis first.
    return graph.emit("Pad", values, widths[-2::-2] + widths[::-2], fill)


def _translate_clamp(
    graph: _GraphRecorder, result: Tensor, values: Tensor, low: Any, high: Any = None
) -> str:
    return graph.emit("Clip", values, low, high)


_TRANSLATORS: dict[str, _Translator] = {
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze", "squeeze"), _translate_reshape),
    **dict.fromkeys(("clone", "alias", "detach"), lambda graph, result, values, *_: graph.get_name(values)),
    **dict.fromkeys(("split", "split_with_sizes"), _translate_split),
    **dict.fromkeys(("t", "transpose"), _translate_transpose),
    **dict.fromkeys(("clamp", "clamp_min", "hardtanh"), _translate_clamp),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool3d_with_indices"), _translate_max_pool),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _translate_average_pool),
    **{name: _make_unary(name.title()) for name in ("relu", "sigmoid", "tanh", "exp", "log", "sqrt")},
    **{name: _make_binary(name.title()) for name in ("add", "sub", "mul", "div")},
    "mm": _make_binary("MatMul"),
    "bmm": _make_binary("MatMul"),
    "mean": _make_reduction("ReduceMean"),
    "sum": _make_reduction("ReduceSum"),
    "amax": _make_reduction("ReduceMax"),
    "max": _make_reduction("ReduceMax"),
    "convolution": _translate_convolution,
    "native_batch_norm": _translate_batch_norm,
    "constant_pad_nd": _translate_pad,
    "index": _translate_index,
    "linalg_vector_norm": _translate_norm,
    "slice": _translate_slice,
    "addmm": lambda graph, result, bias, left, right, beta, alpha: graph.emit(
        "Gemm", left, right, bias, alpha=float(alpha), beta=float(beta)
    ),
    "cat": lambda graph, result, tensors, axis: graph.emit("Concat", *tensors, axis=axis),
    "expand": lambda graph, result, values, *_: graph.emit("Expand", values, list(result.shape)),
    "permute": lambda graph, result, values, order: graph.emit(
        "Transpose", values, perm=[axis % values.ndim for axis in order]
    ),
    "repeat": lambda graph, result, values, counts: graph.emit("Tile", values, counts),
    "index_select": lambda graph, result, values, axis, indices: graph.emit(
        "Gather", values, indices, axis=axis
    ),
    "silu": lambda graph, result, values: graph.emit("Mul", values, graph.emit("Sigmoid", values)),
    "gelu": lambda graph, result, values, approximate: graph.emit("Gelu", values, approximate=approximate),
    "_softmax": lambda graph, result, values, axis, _: graph.emit("Softmax", values, axis=axis),
    "_log_softmax": lambda graph, result, values, axis, _: graph.emit("LogSoftmax", values, axis=axis),
}
