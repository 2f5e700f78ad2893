"""The values that TorchRL's losses read without being steered by them."""

from vmapinfo.compat.readers import CHECKING_MODULES, INDIFFERENT

# These check that an entropy, or the support of a distribution, is finite.
CHECKING_MODULES += ["torchrl.objectives.ppo._get_entropy", "torchrl.objectives.dqn.forward"]
# KLPENPPOLoss compares the divergence with its aim, only to scale a coefficient.
INDIFFERENT.append("torchrl.objectives.ppo.forward")
