"""One rank has only a part of each member, so its norms and distances would be wrong."""

import pytest
import torch
import torch.distributed as dist
from sharding import FORMS, model
from torch.testing._internal.distributed.fake_pg import FakeStore

from vmapinfo import compare_members, watch


@pytest.fixture(params=FORMS)
def sharded(request):
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield FORMS[request.param](model(), dist.init_device_mesh("cpu", (2,)))
    dist.destroy_process_group()


def test_a_sharded_model_is_refused(sharded):
    optimizer = torch.optim.SGD(sharded.parameters())
    with pytest.raises(ValueError, match="sharded"):
        watch(sharded, optimizer, log=print)
    for given in (sharded, {"policy": sharded}):
        with pytest.raises(ValueError, match="sharded"):
            compare_members(given)
