"""TorchRL. Its modules are known by their attributes, so importing this never imports torchrl."""

from __future__ import annotations

from vmapinfo._integrations import hooks
from vmapinfo._integrations.torchrl import calling

# Each ``module.function`` whose conditions change no figure, so that they need not be computed.
# KLPENPPOLoss compares the divergence with its target, only to scale a coefficient.
INDIFFERENT_CODE = ("torchrl.objectives.ppo.forward",)


def register() -> None:
    hooks.adapter_for.add(calling.multi_agent_net)
    hooks.adapter_for.add(calling.other_ensembles)
    # These check that an entropy, or the support of a distribution, is finite.
    hooks.CHECKING_CODE.append("torchrl.objectives.ppo._get_entropy")
    hooks.CHECKING_CODE.append("torchrl.objectives.dqn.forward")
    hooks.CLIPPING_CODE.append("torchrl.data.tensor_specs.project")
    hooks.CLIPPING_CODE.append("torchrl.modules.tensordict_module.common._forward_hook_safe_action")
