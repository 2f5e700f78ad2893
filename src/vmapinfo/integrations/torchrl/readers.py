"""PPO reads its entropy to check that it is finite, and else estimates it from samples."""

from vmapinfo.compat.readers import CHECKING_MODULES

CHECKING_MODULES.append("torchrl.objectives.ppo._get_entropy")
