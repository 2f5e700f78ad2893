"""transformers reads ids and masks to check them, and to choose among kernels of equal work."""

from vmapinfo.compat.readers import CHECKING_MODULES

CHECKING_MODULES += [
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.modeling_utils",
]
