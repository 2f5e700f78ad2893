import gc

import pytest
import torch
from nets import Holder

from vmapinfo import TraceError, summarize


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_paused_and_put_back(enabled):
    def run(_, x):
        raise ValueError(f"collecting: {gc.isenabled()}")

    (gc.enable if enabled else gc.disable)()
    try:
        str(summarize(Holder(run)))
        assert gc.isenabled() == enabled
        with pytest.raises(TraceError, match="collecting: False"):
            summarize(Holder(run), torch.ones(1))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
