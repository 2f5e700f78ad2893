"""watch with optimizers that wrap or replace others, and with a file for each key."""

import copy
import pickle
import warnings

import pytest
import torch
from nets import team

from vmapinfo import summarize, watch


class Lookahead(torch.optim.Optimizer):
    """As it is usually written: an Optimizer by its class only."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
        self.defaults = inner.defaults

    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)

    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        slow = [weight.detach().clone() for weight in weights]
        self.inner.step(closure)
        for weight, old in zip(weights, slow, strict=True):
            weight.data.lerp_(old, 0.75)


class Sam(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.base = torch.optim.SGD(self.param_groups, 0.5)

    def first_step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["old"] = weight.detach().clone()
            weight.data.add_(weight.grad)

    def second_step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.copy_(self.state[weight]["old"])
        self.base.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


def backward(net):
    net.zero_grad()
    net(torch.ones(2, 3, 6)).square().mean().backward()


def of_agent_1(tensors):
    return torch.cat([tensor.detach()[1].flatten() for tensor in tensors])


def lookahead(net):
    optimizer = Lookahead(torch.optim.SGD(net.parameters(), 0.5))
    return optimizer, lambda: optimizer.step()


def accelerated_lookahead(net):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, device_placement=False)
    optimizer = accelerator.prepare(lookahead(net)[0])
    return optimizer, lambda: optimizer.step()


def sam_in_two_steps(net):
    optimizer = Sam(net.parameters())
    return optimizer, lambda: (optimizer.first_step(), backward(net), optimizer.second_step())


def sam_with_a_closure(net):
    optimizer = Sam(net.parameters())
    return [optimizer.base, optimizer], lambda: optimizer.step(lambda: backward(net))


@pytest.mark.filterwarnings("error:gradients keep arriving")
@pytest.mark.parametrize(
    "make", [lookahead, accelerated_lookahead, sam_in_two_steps, sam_with_a_closure]
)
def test_a_step_is_that_of_the_outermost_optimizer(make):
    net, rows, right = team(), [], []
    twin = copy.deepcopy(net)
    (optimizer, step), (_, twins_step) = make(net), make(twin)

    def log(scalars, at):
        rows.append(
            (at, *(scalars[f"agent_networks/agent_1/{x}_norm"] for x in ("update", "grad")))
        )

    with watch(net, optimizer, log=log, every=1):
        for at in range(12):
            before = of_agent_1(twin.parameters())
            backward(net), step(), backward(twin), twins_step()
            update = of_agent_1(twin.parameters()) - before
            gradient = of_agent_1(weight.grad for weight in twin.parameters())
            right.append(pytest.approx((at, update.norm().item(), gradient.norm().item()), 1e-4))
    assert rows == right
    assert all(map(torch.equal, net.parameters(), twin.parameters()))


@pytest.mark.parametrize("schedules_first", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_watched_wrapper_takes_a_scheduler(schedules_first):
    net, steps = team(), []
    optimizer, _ = lookahead(net)
    scheduler = schedules_first and torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with watch(net, optimizer, log=lambda _, at: steps.append(at), every=1):
        scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
        backward(net), optimizer.step(), scheduler.step()
    optimizer.step(), scheduler.step()
    assert steps == [0]


def test_copies_of_a_watched_wrapper_step_by_themselves():
    net = team()
    optimizer, _ = lookahead(net)
    backward(net)
    before = of_agent_1(net.parameters())
    with watch(net, optimizer, log=pytest.fail):
        copy.deepcopy(optimizer).step()
        pickle.loads(pickle.dumps(optimizer)).step()
        summarize(net, torch.ones(2, 3, 6), backward=True, optimizer=optimizer)
    assert torch.equal(of_agent_1(net.parameters()), before) and "step" not in vars(optimizer)


def test_a_replaced_optimizer_is_reported_once():
    net = team()
    old, new = (torch.optim.SGD(net.parameters(), 0.1) for _ in range(2))
    with watch(net, old, log=lambda *_: None), pytest.warns(match="does not step") as caught:
        for optimizer in [old] * 2 + [new] * 30:
            backward(net)
            optimizer.step()
    assert len(caught) == 1


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_many_gradients_for_one_step_are_no_sign_of_that(kind):
    net, steps = team(), []
    optimizer = kind(net.parameters(), 0.01)

    def closure():
        net.zero_grad()
        (loss := net(torch.ones(2, 3, 6)).square().mean()).backward()
        return loss

    with watch(net, optimizer, log=lambda _, at: steps.append(at)), warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(64):
            closure()
        optimizer.step(closure)
    assert steps == [0]


def test_a_csv_logger_keeps_only_the_users_files_open(tmp_path):
    from torchrl.record import CSVLogger

    net, logger = team(), CSVLogger("run", str(tmp_path))
    optimizer = torch.optim.SGD(net.parameters())
    logger.log_scalar("reward", 1.0)
    with watch(net, optimizer, log=logger, every=1):
        optimizer.step(), optimizer.step()
    assert [file.closed for file in logger.experiment.files.values()] == [False]
    assert [len(file.read_text().split()) for file in tmp_path.rglob("*_norm.csv")] == [2] * 9
