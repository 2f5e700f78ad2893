"""Every point at which a library's integration extends vmapinfo.

The core calls these hooks and names no library. Each file in ``integrations/`` has a
``register()`` that adds its functions to them, and the table in ``integrations/__init__.py`` says
when that is called. Saved files have their own list of formats, in ``checkpoint/``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vmapinfo.isolate.adapters import Adapter, Unstacked
    from vmapinfo.isolate.plain import PlainCopy
    from vmapinfo.layer import Shape
    from vmapinfo.resolve.tree import Binding, Encoding

P = ParamSpec("P")
R = TypeVar("R")


class Hook(Generic[P, R]):
    """Functions that answer one question. Each returns None or False where it does not apply."""

    def __init__(self, default: R) -> None:
        self.default = default
        self.functions: list[Callable[P, R | None]] = []

    def add(self, function: Callable[P, R | None]) -> None:
        self.functions.append(function)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Asks the function added last first, so that a library overrides one that it builds on."""
        for function in reversed(self.functions):
            answer = function(*args, **kwargs)
            if answer is not None and answer is not False:
                return answer
        return self.default


# Models and their inputs

# The module that stands for a library's own form of model, such as an ExportedProgram.
to_module: Hook[[object], nn.Module | None] = Hook(None)
# The positional and keyword arguments that a model carries as an example for its forward.
example_inputs: Hook[[object], tuple[tuple[Any, ...], dict[str, Any]] | None] = Hook(None)
# Whether a value is an environment, which belongs in ``env=``.
is_env: Hook[[object], bool] = Hook(False)
# (env, model or None): the batch that ``env=`` stands for. Raises TypeError for any other value.
env_batch: Hook[[Any, nn.Module | None], Any] = Hook(None)
# The optimizer inside a trainer's wrapper, which only passes the steps on.
inner_optimizer: Hook[[Any], Any] = Hook(None)
# Whether a layer takes only tensors although its forward accepts ``*inputs``. For error hints.
takes_only_tensors: Hook[[object], bool] = Hook(False)

# Describing a module

# The type name to show, where the module's class is not the one that the user wrote.
type_name: Hook[[nn.Module], str | None] = Hook(None)
# The options, by name, that change a module's output and that its repr leaves out.
options: Hook[[nn.Module], Mapping[str, Any] | None] = Hook(None)
# Whether a value is a training loss, which holds networks but is not one.
is_loss: Hook[[object], bool] = Hook(False)

# Finding and counting weights

# (tensor, the layer that holds it): the real shape, dtype and bytes of a tensor subclass.
encoding: Hook[[Tensor, nn.Module | None], Encoding | None] = Hook(None)
# Whether a module always runs its template with stacked weights, so that nothing need be guessed.
always_swaps_weights: Hook[[nn.Module], bool] = Hook(False)
# (owner, its bindings): renames the stacks and their members in place, to "agents" for example.
name_members: Hook[[nn.Module, list[Binding]], None] = Hook(None)
# (name, shape, layer's name, names in that layer): whether a tensor in a saved file is a buffer.
is_buffer: Hook[[str, Shape | None, str, Collection[str]], bool] = Hook(False)
# Attributes that only cache weights kept elsewhere, and so are not searched for weights.
CACHE_ATTRIBUTES: set[str] = set()

# Copying

# Tests of whether a module is sharded, offloaded or quantized, each with what makes its copy plain.
# A module may be several of these, so PlainCopy applies every one that fits, in this order.
UNDOING: list[tuple[Callable[[nn.Module], bool], Callable[[nn.Module, PlainCopy], None]]] = []
# What replaces a tensor in that plain copy.
plain_tensor: Hook[[Tensor, PlainCopy], Tensor | None] = Hook(None)
# Prepares a layer's un-stacked copy, and returns the adapter that calls its members in a loop.
adapter_for: Hook[[Unstacked], type[Adapter] | None] = Hook(None)

# Reading values during a run

# Modules, or ``module.function``, that read values only to validate them or to choose between
# kernels of equal work. Their reads do not make a summary value-dependent.
CHECKING_CODE: list[str] = ["torch.distributions", "torch.nn.modules.rnn"]  # cuDNN's seed
# Each ``module.function`` whose conditions change no figure, so that they need not be computed.
INDIFFERENT_CODE: list[str] = []
