"""watch in other people's training loops: wrapped, resumed, compiled, and logged to wandb."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
from nets import mlp, team

from vmapinfo import summarize, watch


def steps_logged(net, optimizer, count, every=1, first=lambda: None):
    found = []
    with watch(net, optimizer, log=lambda _, step: found.append(step), every=every):
        first()
        for _ in range(count):
            net(torch.randn(2, 3, 6)).sum().backward()
            optimizer.step()
    return found


def by_accelerate(net, optimizer):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(net, optimizer)


def by_fabric(net, optimizer):
    return pytest.importorskip("lightning").Fabric(accelerator="cpu").setup(net, optimizer)


def by_lightning(net, optimizer):
    core = pytest.importorskip("lightning.pytorch.core.optimizer")
    from lightning.pytorch import LightningModule, Trainer

    trainer = Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(module := LightningModule())
    module.trainer = trainer
    wrapper = core.LightningOptimizer._to_lightning_optimizer(optimizer, trainer.strategy)
    wrapper.trainer = trainer  # the wrapper refers to the strategy only weakly
    return net, wrapper


@pytest.mark.parametrize("wrap", [by_accelerate, by_fabric, by_lightning])
def test_a_trainers_wrapper(wrap):
    net, x, logged = team(), torch.randn(2, 3, 6), {}
    inner = torch.optim.Adam(net.parameters())
    model, optimizer = wrap(net, inner)
    assert optimizer is not inner
    with watch(model, optimizer, log=lambda scalars, _: logged.update(scalars)):
        net(x).sum().backward()
        optimizer.step()
    (norm,) = (value for key, value in logged.items() if key.endswith("agent_1/grad_norm"))
    right = torch.cat([weight.grad[1].flatten() for weight in net.parameters()]).norm()
    assert norm == pytest.approx(right.item())
    plain, wrapped = (summarize(net, x, backward=True, optimizer=o) for o in (inner, optimizer))
    assert (wrapped.memory, wrapped.optimizer) == (plain.memory, plain.optimizer)
    assert summarize(model, x, backward=True, optimizer=optimizer).optimizer == plain.optimizer
    assert steps_logged(model, optimizer, 0) == [] and not inner._optimizer_step_pre_hooks


@pytest.mark.parametrize("wrap", [by_accelerate, by_fabric, by_lightning])
def test_a_trainers_wrapper_that_has_loaded_a_state(wrap):
    net = mlp(6, 2)
    _, optimizer = wrap(net, torch.optim.Adam(net.parameters()))
    optimizer.load_state_dict(optimizer.state_dict())
    state = summarize(net, torch.randn(4, 6), backward=True, optimizer=optimizer).optimizer
    assert (state.type, state.nbytes) == ("Adam", 2 * 14 * 4 + 2 * 4)


def test_what_a_wrapper_keeps_in_its_own_step_counts():
    class Averaging(torch.optim.Optimizer):
        param_groups = property(lambda self: self.inner.param_groups)
        state = property(lambda self: self.inner.state)

        def __init__(self, inner):
            self.inner, self.average = inner, None

        def step(self):
            self.inner.step()
            self.average = self.average or [w.clone() for w in self.param_groups[0]["params"]]

    net = mlp(6, 2)
    optimizer = Averaging(torch.optim.SGD(net.parameters()))
    summary = summarize(net, torch.randn(4, 6), backward=True, optimizer=optimizer)
    assert summary.optimizer.nbytes == 14 * 4


def test_a_step_of_fabrics_model_in_mixed_precision():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", precision="bf16-mixed")
    net, x = mlp(6, 2), torch.randn(4, 6)
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    summary = summarize(model, x, backward=True, optimizer=optimizer)
    assert summary.memory.optimizer == 2 * 14 * 4 + 2 * 4  # two moments, and two counts of steps
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        model(x).sum().backward()


def test_a_wrapper_written_by_hand():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, *inner):
            vars(self).update({f"inner_{at}": each for at, each in enumerate(inner)})

        def step(self):
            self.inner_0.step()

    net = mlp(6, 2)
    one, other = (torch.optim.SGD(net.parameters()) for _ in range(2))
    assert steps_logged(net, Wrapper(Wrapper(one)), 2) == [0, 1]
    with pytest.raises(TypeError, match="Pass the torch optimizers that it wraps"):
        watch(net, Wrapper(one, other), log=print)


@pytest.mark.parametrize("loads_first", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_resumed_run_logs_the_steps_of_an_unbroken_one(kind, loads_first):
    net = team()
    first, second = kind(net.parameters()), kind(net.parameters())
    assert steps_logged(net, first, 7, every=5) == [0, 5]

    def load():
        second.load_state_dict(copy.deepcopy(first.state_dict()))

    if loads_first:
        load()
    assert steps_logged(net, second, 9, 5, (lambda: None) if loads_first else load) == [10, 15]


def test_the_peak_stays_exact_unless_the_user_has_a_hook_too():
    net, x = team(), torch.randn(8, 3, 6)
    optimizer = torch.optim.Adam(net.parameters())
    right = summarize(net, x, backward=True, optimizer=optimizer).memory
    with watch(net, optimizer, log=pytest.fail):
        assert right.exact and summarize(net, x, backward=True, optimizer=optimizer).memory == right
        next(net.parameters()).register_post_accumulate_grad_hook(lambda weight: None)
        assert not summarize(net, x, backward=True, optimizer=optimizer).memory.exact


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_compiled_step_keeps_its_graphs(has_closure):
    def train(log):
        torch.compiler.reset()
        torch.manual_seed(0)
        net, sizes = mlp(6, 2), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        def backward():
            net(torch.ones(4, 6)).square().sum().backward()

        @torch.compile(backend=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph)
        def step():
            optimizer.step(backward if has_closure else backward())

        if log:
            watch(net, optimizer, log=log, every=2)
        for _ in range(3):
            step()
        return sizes, [weight.tolist() for weight in net.parameters()]

    logged = []
    plain = train(None)
    assert train(lambda _, step: logged.append(step)) == plain
    assert plain[0] and logged == [0, 2]


def test_the_warning_points_at_the_users_step():
    net = mlp(6, 2)
    optimizer = torch.optim.SGD(net.parameters())
    with watch(net, optimizer, log=lambda *_: None), pytest.warns(RuntimeWarning) as caught:
        net(torch.full((1, 6), torch.nan)).sum().backward()
        optimizer.step()
    assert caught[0].filename == __file__


class Run:
    """wandb's rule for steps. The real one starts a service, which tests should not."""

    def __init__(self):
        self.step, self.rows, self.axes = 0, {}, {}
        self.settings = SimpleNamespace(mode="offline")

    def define_metric(self, name, step_metric):
        self.axes[name] = step_metric

    def log(self, data, step=None, commit=None):
        assert step is None or step >= self.step, "wandb would drop this row"
        self.step = self.step if step is None else step
        self.rows.setdefault(self.step, {}).update(data)
        self.step += step is None if commit is None else commit


@pytest.mark.parametrize(
    ("stride", "right"),
    [
        (None, {0: 0, 3: 3, 6: 6}),
        (1000, {0: 0, 1000: 3, 2000: 6}),  # the user logs by frames
        (1, {0: 0, 1: 3, 2: 6}),  # or by iterations, which are fewer than the steps
    ],
)
def test_wandb_drops_neither_our_rows_nor_the_users(stride, right):
    from torchrl.record import WandbLogger

    options = inspect.signature(WandbLogger.log_scalar).parameters
    if "commit" not in options or "override_global_step" in options:
        pytest.skip("this TorchRL does not log at wandb's own step")
    logger, net = object.__new__(WandbLogger), team()
    run = logger.experiment = Run()
    optimizer = torch.optim.SGD(net.parameters())
    with watch(net, optimizer, log=logger, every=3):
        for iteration in range(1, 4):
            for _ in range(3):
                optimizer.step()
            if stride:
                logger.log_scalar("reward", 1.0, step=iteration * stride)
    key = "agent_networks/agent_1/weight_norm"
    assert {at: row[run.axes[key]] for at, row in run.rows.items() if key in row} == right
