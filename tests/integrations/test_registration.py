"""Each integration is listed in one table, and registers once, when its library is imported."""

import pkgutil
import sys
from types import ModuleType

from vmapinfo import _integrations as integrations
from vmapinfo._base.hooks import Hook
from vmapinfo._integrations import hooks


def test_the_table_lists_every_integration():
    files = {found.name for found in pkgutil.iter_modules(integrations.__path__)}
    assert set(integrations.LIBRARIES) == files - {"hooks", "quantized_layers"}


def test_an_integration_registers_once_its_library_is_imported(monkeypatch):
    monkeypatch.setattr(integrations, "LIBRARIES", {"transformers": ("a_library",)})
    monkeypatch.setattr(integrations, "_registered", set())
    monkeypatch.setattr(hooks, "CHECKING_CODE", [])
    integrations.load_integrations()
    assert hooks.CHECKING_CODE == []

    monkeypatch.setitem(sys.modules, "a_library", ModuleType("a_library"))
    integrations.load_integrations()
    integrations.load_integrations()
    assert hooks.CHECKING_CODE.count("transformers.masking_utils") == 1


def test_the_latest_function_that_applies_answers():
    hook = Hook("default")
    hook.add(lambda number: "positive" if number > 0 else None)
    hook.add(lambda number: number > 9 and "large")
    assert [hook(number) for number in (0, 1, 10)] == ["default", "positive", "large"]
