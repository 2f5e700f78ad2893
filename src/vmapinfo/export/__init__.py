"""ONNX export of the un-stacked model, checked against the original before it is written."""

from __future__ import annotations

import ast
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.switches import closing_vmap_levels, unvalidated_distributions
from vmapinfo.compat.tensordicts import is_tensordict
from vmapinfo.errors import MissingExtraError, UnfitError, VmapinfoError
from vmapinfo.integrations import require_model
from vmapinfo.isolate.adapters import Unrunnable
from vmapinfo.isolate.guard import Guard
from vmapinfo.isolate.isolation import Isolation
from vmapinfo.isolate.sandbox import sandbox
from vmapinfo.members.unstack import Unstacker
from vmapinfo.render.files import writable_path, write_whole
from vmapinfo.resolve import resolve
from vmapinfo.resolve.describe import is_tensordict_module, key_text, tensordict_keys
from vmapinfo.resolve.node import Resolved
from vmapinfo.trace import trace
from vmapinfo.trace.inputs import Inputs, parse_inputs
from vmapinfo.trace.values import survey

# The exporter takes a size of 1 for a constant, so it sees 2 rows; the checks use others.
_EXPORT_ROWS, _CHECK_ROWS = 2, (1, 5)
_MAX_ROWS = 1024  # of the example, which is checked too
_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 5e-2}
_DEFAULT_TOLERANCE = 1e-3


def export_onnx(
    model: nn.Module,
    *inputs: Any,
    to: str | os.PathLike[str],
    input_size: Any = None,
    env: Any = None,
) -> Path:
    """Writes the model, in eval mode and acting deterministically, as an ONNX file.

    The first dimension of each input is the batch, and stays dynamic. The file is put in place
    only after it has passed the ONNX checker and matched the model in onnxruntime.
    """
    path, model = writable_path(to), require_model(model)
    for package in ("onnx", "onnxscript", "onnxruntime"):
        try:
            import_module(package)
        except ImportError:
            raise MissingExtraError.naming("onnx", f"export_onnx needs {package}") from None
    with sandbox(), _deterministic():
        given = parse_inputs(inputs, input_size, None, None, env)
        if given is None:
            raise UnfitError("export_onnx needs an example: pass inputs, input_size= or env=")
        isolation = Isolation()
        original = _evaluating(isolation, model)
        resolved = resolve(original)
        if resolved.lazy:
            raise UnfitError("the model is lazy, so it has no weights to export; run it once first")
        keys, examples = _examples(original, resolved, given, vary=env is not None)
        unstacked = _runnable(resolved)
        reference = _Flat(original, keys)
        sizes = dict.fromkeys((*_CHECK_ROWS, len(examples[0])))
        batches = [[_with_rows(example, rows) for example in examples] for rows in sizes]
        try:
            with Guard(isolation):
                expected = [
                    reference.named_outputs([x.clone() for x in batch]) for batch in batches
                ]
        except Exception as error:
            raise VmapinfoError(
                "the model does not run at other batch sizes; the first dimension of every input "
                f"must be the batch. {type(error).__name__}: {error}"
            ) from error
        names = [key_text(key) for key in keys] if keys else _numbered("input", len(examples))
        content = _convert(_Flat(unstacked, keys), examples, names, expected[0])
        _verify(content, names, batches, expected)
    write_whole(path, content)
    return path


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, keys: Sequence[Any]) -> None:
        super().__init__()
        self.model, self.keys = model, keys

    def named_outputs(self, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
        args = tuple(tensors)
        if self.keys:
            data = dict(zip(self.keys, tensors, strict=True))
            args = (import_module("tensordict").TensorDict(data, tensors[0].shape[:1]),)
        result = self.model(*args)
        if isinstance(result, torch.distributions.Distribution):
            raise UnfitError(
                "the model returns a distribution; return its mode or parameters instead"
            )
        return survey(result, list(dict.fromkeys(tensordict_keys(self.model)[1])))[1]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in self.named_outputs(tensors))


@contextmanager
def _deterministic() -> Iterator[None]:
    modes = import_module("tensordict.nn")
    with modes.set_interaction_type(modes.InteractionType.DETERMINISTIC):
        yield


def _evaluating(isolation: Isolation, model: nn.Module) -> nn.Module:
    copy = isolation.copy_model(model)
    for module in isolation.copier.modules:
        module.training = False
    return copy


def _runnable(resolved: Resolved) -> nn.Module:
    unstacker = Unstacker()
    unstacked = unstacker.build(resolved.root)
    for (node, _), module in unstacker.modules.items():
        if isinstance(module, Unrunnable):
            raise UnfitError(
                f"cannot export {node.path or 'the model'} ({type(module).__name__}): how it calls "
                "its stacked weights cannot be known. Export its actor, or a member from extract()."
            )
    return unstacked


def _examples(
    model: nn.Module, resolved: Resolved, given: Inputs, vary: bool
) -> tuple[list[Any], list[Tensor]]:
    """The TensorDict keys that the model reads, if any, and a tensor for each input."""
    args = given.args
    if given.sizes:
        run = trace(model, resolved, given, compute=False)
        if run.failure:
            raise VmapinfoError(f"cannot export: {run.failure.message}") from run.failure.error
        args, kwargs = given.arrange(
            model, [torch.zeros(s.shape, dtype=s.dtype, device=s.device) for s in run.specs], (), {}
        )
        args, vary = (*args, *kwargs.values()), True
    keys: list[Any] = []
    if len(args) == 1 and is_tensordict(args[0]):
        data = args[0] if args[0].batch_dims or given.sizes or not vary else args[0].unsqueeze(0)
        wanted = tensordict_keys(model)[0] or list(data.keys(True, True))
        keys = [key for key in wanted if data.get(key, None) is not None]
        args = tuple(data.get(key) for key in keys)
        if not keys:
            raise UnfitError(f"the input has none of the keys that the model reads: {wanted}")
    elif is_tensordict_module(model):
        keys = tensordict_keys(model)[0][: len(args)]
    if not all(isinstance(arg, Tensor) and arg.dim() and len(arg) for arg in args):
        raise UnfitError(
            "inputs must be tensors with a batch dimension first, or one TensorDict of them"
        )
    rows = min(max(len(args[0]), *_CHECK_ROWS), _MAX_ROWS)
    examples = [_with_rows(arg, rows) for arg in args]
    # All-zero inputs would hide most mismatches.
    return keys, [torch.rand_like(x) if vary and x.is_floating_point() else x for x in examples]


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    return tensor.detach()[torch.arange(rows) % len(tensor)].contiguous()


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}_{at}" for at in range(count)]


def _convert(
    model: _Flat, examples: list[Tensor], input_names: list[str], outputs: list[tuple[str, Tensor]]
) -> bytes:
    if not outputs:
        raise UnfitError("the model returns no tensor, so there is nothing to export")
    taken = list(input_names)
    for (name, _), default in zip(outputs, _numbered("output", len(outputs)), strict=True):
        name = name or default
        while name in taken:
            name += "_out"
        taken.append(name)
    batch = torch.export.Dim("batch")
    with ExitStack() as undo:
        undo.enter_context(closing_vmap_levels())
        undo.enter_context(unvalidated_distributions())
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        try:
            program: Any = torch.onnx.export(
                model.eval(),
                tuple(_with_rows(example, _EXPORT_ROWS) for example in examples),
                input_names=input_names,
                output_names=taken[len(input_names) :],
                dynamic_shapes=(tuple({0: batch} for _ in examples),),
                dynamo=True,
                verbose=False,
            )
            proto = program.model_proto
            _name_nodes(proto)
            return bytes(proto.SerializeToString())
        except Exception as error:
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0]
            raise VmapinfoError(
                f"torch cannot export this model to ONNX. {type(cause).__name__}: {reason}"
            ) from error


def _name_nodes(proto: Any) -> None:
    """Names each node after its layer's path, which is what Netron shows."""
    for number, node in enumerate(proto.graph.node):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
        path = next(
            (s.removeprefix("model.") for s in reversed(scopes) if s.startswith("model.")), ""
        )
        node.name = f"{path}/{node.op_type}_{number}".lstrip("/")
        # The rest is stack traces, with paths on the exporting machine.
        del node.metadata_props[:]


def _verify(
    content: bytes,
    names: list[str],
    batches: list[list[Tensor]],
    expected: list[list[tuple[str, Tensor]]],
) -> None:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    try:
        import_module("onnx").checker.check_model(content)
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        needed = {entry.name for entry in session.get_inputs()}
        results = [
            session.run(
                None, {n: x.cpu().numpy() for n, x in zip(names, batch, strict=True) if n in needed}
            )
            for batch in batches
        ]
    except Exception as error:
        raise VmapinfoError(
            "the exported graph does not check or run, so nothing was written. The exporter may "
            f"have fixed the batch size, as it does for some recurrent layers: {error}"
        ) from error
    for batch, result, outputs in zip(batches, results, expected, strict=True):
        for entry, array, (_, wanted) in zip(session.get_outputs(), result, outputs, strict=False):
            got, wanted = torch.as_tensor(array).double(), wanted.cpu()
            tolerance = _TOLERANCE.get(wanted.dtype, _DEFAULT_TOLERANCE)
            if got.shape != wanted.shape or not torch.allclose(
                got, wanted.double(), tolerance, tolerance / 10, equal_nan=True
            ):
                raise VmapinfoError(
                    f"the exported graph does not match the model in {entry.name!r} at batch size "
                    f"{len(batch[0])}, so nothing was written. Does the forward draw random "
                    "numbers, keep state, or branch on the batch size?"
                )
