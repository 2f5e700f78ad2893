"""transformers reads ids and masks to check them, and to choose among kernels of equal work."""

from vmapinfo._integrations import hooks


def register() -> None:
    hooks.CHECKING_CODE.append("transformers.masking_utils")
    hooks.CHECKING_CODE.append("transformers.modeling_attn_mask_utils")
    hooks.CHECKING_CODE.append("transformers.modeling_utils")
