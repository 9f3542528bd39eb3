"""Networks as ONNX graphs: traced, quantised and run."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from topwork.finetune.backbones.base import unfused_attention
from topwork.finetune.core.errors import InputError, first_line

SLOWER_FUSIONS = ["SkipLayerNormFusion"]


def require(purpose: str) -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(f'{purpose} needs the onnx extra. In a clone: pip install ".[onnx]"')


def trace(module: nn.Module, example: Mapping[str, Tensor], output: str, path: Path) -> None:
    """The graph takes any number of rows, and texts of any length."""
    free = torch.export.Dim.DYNAMIC
    shapes = {
        name: {axis: free for axis, size in enumerate(value.shape) if size > 1}
        if name != "pixels"
        else {0: free}
        for name, value in example.items()
    }
    try:
        with _quietly(), unfused_attention(module):
            program = torch.onnx.export(
                _ByName(module, list(example)).eval(),
                tuple(example.values()),
                dynamic_shapes=(tuple(shapes.values()),),
                input_names=list(example),
                output_names=[output],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise InputError(f"This model cannot be written as an ONNX graph ({reason}).") from error
    assert program
    program.save(path)


def quantise(path: Path) -> None:
    """The backbone's matrix products get int8 weights, and scale their inputs as they run."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load(path)
    weights = {weight.name for weight in graph.graph.initializer}
    products = [
        node.name
        for node in graph.graph.node
        if node.op_type == "MatMul"
        and node.input[1] in weights
        and not any(
            "Head" in entry.value for entry in node.metadata_props if entry.key == "namespace"
        )
    ]
    if not products:
        raise InputError(
            "This backbone has no layers that int8 speeds up, as a convolutional one or GPT-2 has "
            "not. Leave out --precision."
        )
    del graph.graph.value_info[:]  # The quantiser infers them again, and rejects a difference.
    with _quietly():
        quantize_dynamic(
            graph,
            path,
            ["MatMul"],
            per_channel=True,
            reduce_range=overflows(),
            nodes_to_quantize=products,
        )


class Session:
    """Runs on one core. Several threads can call it at once, which is quicker than sharing each."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session: Any = onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=SLOWER_FUSIONS
        )

    @classmethod
    def if_whole(cls, path: Path) -> Self | None:
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf, NoSuchFile

        with suppress(Fail, InvalidProtobuf, NoSuchFile):
            return cls(path)
        return None

    def __call__(self, arguments: Mapping[str, Tensor]) -> Tensor:
        feed = {name: value.contiguous().numpy() for name, value in arguments.items()}
        return torch.from_numpy(self._session.run(None, feed)[0])


class _ByName(nn.Module):
    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *values: Tensor) -> Tensor:
        outputs: Tensor = self.module(**dict(zip(self.names, values, strict=True)))
        return outputs


def overflows() -> bool:
    """Without VNNI, an x86 processor sums pairs of 8-bit products in 16 bits."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx2") and not (has.get("avx512_vnni") or has.get("avx_vnni")))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantiser give advice that is meant for their own callers."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
