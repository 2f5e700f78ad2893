"""watch, against norms taken by hand around the optimizer's step."""

import copy
import warnings
from itertools import chain

import pytest
import torch
from nets import BatchedLinear, Holder, mlp, team, team_sac, transitions
from torch import nn

from vmapinfo import summarize, watch


def flat(tensors):
    return torch.cat([tensor.detach().flatten(1) for tensor in tensors], 1)


def step(net, optimizer, x=None, clip=None):
    optimizer.zero_grad()
    net(torch.randn(8, 3, 6) if x is None else x).square().mean().backward()
    if clip:
        nn.utils.clip_grad_norm_(net.parameters(), clip)
    optimizer.step()


def recorder():
    logged = {}
    return logged, lambda scalars, at: logged.setdefault(at, {}).update(scalars)


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "overwrites its gradients": lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True, foreach=True),
}


@pytest.mark.parametrize("closure", [None, "positional", "keyword"])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_members_norms(make, closure):
    net, (logged, log), grads = team(), recorder(), []
    optimizer, before = make(list(net.parameters())), flat(net.parameters())

    def backward():
        net(torch.randn(8, 3, 6)).square().mean().backward()
        grads.append(flat(p.grad for p in net.parameters()))

    with watch(net, optimizer, log=log):
        if closure == "keyword":
            optimizer.step(closure=backward)
        else:
            optimizer.step(backward if closure else backward())
    after = flat(net.parameters())
    right = {"weight_norm": after, "grad_norm": grads[0], "update_norm": after - before}
    assert logged[0] == pytest.approx(
        {
            f"agent_networks/agent_{at}/{name}": values[at].norm().item()
            for name, values in right.items()
            for at in range(3)
        },
        rel=1e-5,
    )


def test_training_is_the_same_bit_for_bit():
    def train(log):
        torch.manual_seed(0)
        loss = team_sac()
        optimizer = torch.optim.Adam(loss.parameters())
        if log:
            watch(loss, optimizer, log=log, every=2)
        for _ in range(5):
            optimizer.zero_grad()
            terms = loss(transitions(4, 3))
            (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
            optimizer.step()
        return [*loss.parameters(), torch.get_rng_state()]

    logged, log = recorder()
    assert all(map(torch.equal, train(None), train(log)))
    assert list(logged) == [0, 2, 4]
    assert len(logged[4]) == 3 * (3 + 2 * 3 + 1) + 2 * 3  # actors, critics, log_alpha; targets


def test_it_names_the_first_broken_agent_once_though_clipping_spreads_the_nan():
    net = team()
    optimizer, x = torch.optim.Adam(net.parameters()), torch.randn(8, 3, 6)
    x[2, 1, 0] = torch.nan
    with watch(net, optimizer, log=recorder()[1], every=5):
        step(net, optimizer)
        with pytest.warns(
            RuntimeWarning, match="step 1: .* of agent 1 of agent_networks"
        ) as caught:
            for _ in range(6):
                step(net, optimizer, x, clip=1.0)
    assert len(caught) == 1
    assert net.params["0", "weight"].isnan().all()


def test_a_broken_module_of_a_list_is_named():
    nets = nn.ModuleDict({"critics": nn.ModuleList(mlp(6, 1) for _ in range(3))})
    optimizer, x = torch.optim.SGD(nets.parameters(), 0.1), torch.randn(3, 8, 6)
    x[1, 0, 0] = torch.inf
    with watch(nets, optimizer, log=recorder()[1]), pytest.warns(match="of critic 1 of critics"):
        sum(net(own).sum() for net, own in zip(nets["critics"], x, strict=True)).backward()
        nn.utils.clip_grad_norm_(nets.parameters(), 1.0)
        optimizer.step()


def test_a_step_that_a_grad_scaler_skips_is_no_fault():
    net, scaler = team(), torch.amp.GradScaler("cpu", init_scale=2.0**126)
    optimizer, (logged, log) = torch.optim.Adam(net.parameters()), recorder()
    with watch(net, optimizer, log=log, every=1), warnings.catch_warnings():
        warnings.simplefilter("error")
        for scale in (None, 1.0):
            optimizer.zero_grad()
            scaler.scale(1e6 * net(torch.randn(8, 3, 6)).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update(scale or 1.0)
    assert list(logged) == [0]


def test_removing_leaves_no_hook():
    net, (logged, log) = team(), recorder()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    watcher = watch(net, optimizer, log=log, every=1)
    step(net, optimizer)
    copy.deepcopy(net)
    watcher.remove()
    step(net, optimizer)
    assert list(logged) == [0]
    assert not any(p._post_accumulate_grad_hooks for p in net.parameters())


def test_each_optimizer_reports_what_it_trains():
    model, (logged, log) = nn.ModuleDict({"actor": team(), "critic": mlp(6, 2)}), recorder()
    optimizers = {name: torch.optim.SGD(net.parameters(), 0.1) for name, net in model.items()}
    watch(model, optimizers, log=log)
    step(model["critic"], optimizers["critic"])
    assert set(logged[0]) == {f"critic/{name}_norm" for name in ("weight", "grad", "update")}


@pytest.mark.parametrize("parts", [[slice(None)], [slice(0, 1), slice(1, None)]], ids=len)
def test_optimizers_that_share_out_the_agents_and_their_layers(parts):
    model, rows, right = (
        nn.ModuleDict({"agents": nn.ModuleList(mlp(6, 8, 2) for _ in range(3))}),
        [],
        [],
    )
    vector = nn.utils.parameters_to_vector
    optimizers = [[torch.optim.Adam(a[p].parameters(), 0.1) for p in parts] for a in model.agents]
    with watch(model, chain(*optimizers), log=lambda *row: rows.append(row), every=1):
        for at in range(2):
            for member, (agent, own) in enumerate(zip(model.agents, optimizers, strict=True)):
                agent(torch.randn(4, 6)).square().sum().backward()
                before, grad = (
                    vector(agent.parameters()),
                    vector(p.grad for p in agent.parameters()),
                )
                for optimizer in own:
                    optimizer.step()
                    optimizer.zero_grad()
                after = vector(agent.parameters())
                norms = {"weight": after, "grad": grad, "update": after - before}
                row = {f"agents/agent_{member}/{k}_norm": v.norm().item() for k, v in norms.items()}
                right.append((pytest.approx(row, rel=1e-5), at))
    assert rows == right


def test_a_member_waits_for_its_slower_optimizer():
    net, rows = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))), []
    fast, slow = (torch.optim.SGD([layer.weight], 1.0) for layer in net[0])
    with watch(net, [fast, slow], log=lambda s, at: rows.append((at, s["0/update_norm"])), every=1):
        for at, gradient in enumerate([1.0, 3.0, 1.0, 7.5]):
            net[0][0].weight.grad = torch.full((1, 1), gradient)
            net[0][1].weight.grad = torch.full((1, 1), 4.0)
            fast.step()
            if at % 2:
                slow.step()
    assert rows == [(0, pytest.approx(5)), (1, pytest.approx(8.5))]


def test_an_optimizer_that_never_steps_does_not_stop_the_logs():
    net, rows = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))), []
    busy, idle = (torch.optim.SGD([layer.weight], 1.0) for layer in net[0])
    net[0][0].weight.grad = torch.full((1, 1), 3.0)
    with watch(net, [busy, idle], log=lambda s, at: rows.append((at, s["0/grad_norm"])), every=10):
        for _ in range(21):
            busy.step()
    assert rows == [(10, 3), (20, 3)]


def test_batched_and_lazy_layers():
    model, (logged, log) = nn.Sequential(BatchedLinear(6, 4, 8), nn.LazyLinear(1)), recorder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    watch(model, optimizer, log=log, members=8)
    step(model, optimizer)
    right = flat(model[0].parameters())[5].norm().item()
    assert logged[0]["member_5/weight_norm"] == pytest.approx(right)


def test_a_torchrl_logger(tmp_path):
    from torchrl.record import CSVLogger

    net = team()
    optimizer, logger = torch.optim.SGD(net.parameters(), 0.1), CSVLogger("run", str(tmp_path))
    watch(net, optimizer, log=logger, every=2)
    for _ in range(3):
        step(net, optimizer)
    (file,) = tmp_path.rglob("agent_1/weight_norm.csv")
    at, value = file.read_text().split()[-1].split(",")
    assert (at, float(value)) == ("2", pytest.approx(flat(net.parameters())[1].norm().item()))


def test_a_tensorboard_writer(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    net = team()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with SummaryWriter(tmp_path) as writer, watch(net, optimizer, log=writer):
        step(net, optimizer)
    saved = events.EventAccumulator(str(tmp_path)).Reload()
    (event,) = saved.Scalars("agent_networks/agent_2/weight_norm")
    assert event.value == pytest.approx(flat(net.parameters())[2].norm().item())


def test_bad_arguments():
    net = team()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with pytest.raises(ValueError, match="none of the model's weights"):
        watch(team(), optimizer, log=print)
    with pytest.raises(ValueError, match="1 or more"):
        watch(net, optimizer, log=print, every=0)
    with pytest.raises(TypeError, match="log must be"):
        watch(net, optimizer, log="runs/")
    with pytest.raises(TypeError, match="optimizer must be"):
        watch(net, torch.optim.SGD, log=print)


def test_a_sparse_gradient():
    net, (logged, log) = nn.Sequential(nn.Embedding(5, 4, sparse=True)), recorder()
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    with watch(net, optimizer, log=log):
        net(torch.tensor([1, 1])).sum().backward()  # four entries of 2
        optimizer.step()
    assert (logged[0]["0/grad_norm"], logged[0]["0/update_norm"]) == pytest.approx((4, 2))


def test_frozen_weights_are_not_copied():
    net, (logged, log), copied = nn.Sequential(mlp(6, 8, 2)), recorder(), []
    net[0][0].requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), 0.5)

    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            copied.extend([args[0].shape] if func is torch.Tensor.clone else [])
            return func(*args, **(kwargs or {}))

    with watch(net, optimizer, log=log), Copies():
        step(net, optimizer)
    assert copied == [(2, 8), (2,)]
    assert logged[0]["0/update_norm"] == pytest.approx(logged[0]["0/grad_norm"] / 2, rel=1e-4)
    whole = nn.utils.parameters_to_vector(net.parameters()).norm().item()
    assert logged[0]["0/weight_norm"] == pytest.approx(whole)


def test_a_head_on_a_quantized_trunk():
    ao = pytest.importorskip("torchao.quantization")
    inner, (logged, log) = nn.Sequential(nn.Linear(6, 32, bias=False), nn.Linear(32, 2)), recorder()
    ao.quantize_(inner[0].requires_grad_(False), ao.Int8WeightOnlyConfig())
    net, optimizer = nn.Sequential(inner), torch.optim.SGD(inner[1].parameters(), 0.5)
    with watch(net, optimizer, log=log):
        step(net, optimizer)
    head = nn.utils.parameters_to_vector(inner[1].parameters()).norm().item()
    assert logged[0]["0/weight_norm"] == pytest.approx(head)


def test_a_step_that_calls_its_parents_is_one_step():
    class Zeroing(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            for weight in self.param_groups[0]["params"]:
                weight.data.zero_()

    net, (logged, log) = team(), recorder()
    torch.optim.SGD(net.parameters())  # from now on, torch calls the hooks in the parent too
    optimizer, before = Zeroing(net.parameters()), flat(net.parameters())
    with watch(net, optimizer, log=log, every=1):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(3):
            step(net, optimizer)
    assert list(logged) == [0, 1, 2]
    assert logged[0]["agent_networks/agent_1/update_norm"] == pytest.approx(before[1].norm().item())


def test_a_team_that_only_a_run_shows_and_the_trunk_beside_it():
    run = lambda self, x: torch.einsum("bi,ieo->beo", self.trunk(x), self.heads)  # noqa: E731
    model = Holder(run, trunk=nn.Linear(6, 4), heads=nn.Parameter(torch.randn(4, 5, 2)))
    x, (logged, log) = torch.randn(8, 6), recorder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, log=log, team=summarize(model, x).teams[0]):
        step(model, optimizer, x)
    assert logged[0]["member_3/grad_norm"] == pytest.approx(model.heads.grad[:, 3].norm().item())
    assert len(logged[0]) == 3 * (5 + 1) and "trunk/weight_norm" in logged[0]


def test_a_team_by_its_name():
    model, (logged, log) = nn.ModuleDict({"red": team(), "blue": team()}), recorder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, log=log, team="blue"):
        step(model["blue"], optimizer)
    assert len(logged[0]) == 9 and all(key.startswith("blue/") for key in logged[0])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_population_of_flat_vectors(by_hand):
    population, (logged, log) = torch.randn(5, 14, requires_grad=not by_hand), recorder()
    optimizer = torch.optim.SGD([population], 0.5)
    with watch(nn.Linear(6, 2), optimizer, log=log, params=population):
        population.grad = torch.arange(5.0)[:, None].repeat(1, 14)
        optimizer.step()
    found = {key.rpartition("/")[2]: v for key, v in logged[0].items() if "member_4" in key}
    right = {"grad_norm": 4 * 14**0.5, "update_norm": 2 * 14**0.5}
    assert found == pytest.approx(right | {"weight_norm": population[4].norm().item()})


def test_running_statistics_outside_any_team():
    net = nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2))
    net[1].running_var[0] = torch.inf
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with watch(net, optimizer, log=recorder()[1]), pytest.warns(match="in the weights of 1"):
        step(net, optimizer, torch.randn(8, 6))
