"""Python modules that read a tensor's values only to check them, or to choose between equal paths.

A read from one of them does not make a summary value-dependent. Integrations add their own.
"""

CHECKING_MODULES = ["torch.distributions"]
