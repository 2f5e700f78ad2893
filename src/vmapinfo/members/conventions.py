"""The names that un-stacked models pickled by release 0.1.0 look for in this module."""

# ruff: noqa: F401
from vmapinfo.integrations.benchmarl import RecurrentAgentLoop
from vmapinfo.integrations.tensordict import EnsembleLoop
from vmapinfo.integrations.torchrl.calling import AgentLoop, QEnsembleLoop, SharedCall
from vmapinfo.isolate.adapters import CannotRunError, UnstackedParams
from vmapinfo.isolate.adapters import Unrunnable as Unrunnable
from vmapinfo.isolate.adapters import blank as _blank
