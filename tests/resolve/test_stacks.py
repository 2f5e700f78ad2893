import copy

import pytest
import torch
from nets import Holder, ensemble, mlp, normed, policy, q_value, sac, team, team_sac, transitions
from oracles import codes, mlp_macs, mlp_params, snapshot
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictParams, TensorDictSequential
from torch import nn
from torch.func import stack_module_state
from zoo import ZOO

from vmapinfo import register_resolver, summarize

MEMBER = mlp_params(6, 8, 2)


def members():
    return [mlp(6, 8, 2) for _ in range(5)]


def test_a_loss_reads_by_role():
    summary = summarize(team_sac())
    text = " ".join(summary.table().split())
    for words in ("log_alpha", "actor_network", "2 critics × 3 agents", "(target)", "stale"):
        assert words in text
    assert summary["qvalue_network.1.module.agent_networks.2"].params == mlp_params(24, 8, 1)
    assert summary["qvalue_network.*.module.agent_networks.2"].copies == 2
    assert summary["target_qvalue_network"].params == 0


def test_work_goes_to_the_stack_whose_weights_did_it():
    summary = summarize(team_sac(), transitions(4, 3))
    one_pass = 4 * 2 * 3 * mlp_macs(24, 8, 1)
    assert summary["qvalue_network"].macs == 2 * one_pass  # for the actor's loss, and its own
    assert summary["target_qvalue_network"].macs == one_pass


def test_the_second_place_of_a_trunk_names_the_first():
    summary = summarize(ZOO["loss_ppo_with_shared_trunk"](2).model)
    second = summary["critic_network.module.0"]
    assert (second.params, second.same_as) == (0, "actor_network.module.0.module.0")
    assert summary["critic_network.module.0.module"].type == "Linear"


def test_an_ensemble_of_teams_nests():
    summary = summarize(ensemble(team(), 2))
    assert summary["module.*.module.agent_networks.*.0"].copies == 6
    assert summary.params == 6 * MEMBER


@pytest.mark.parametrize(
    "stack",
    [
        lambda nets: TensorDict.from_modules(*nets),
        lambda nets: TensorDict.from_modules(*nets, as_module=True),
        lambda nets: TensorDict.from_modules(*nets, lazy_stack=True),
        lambda nets: TensorDict.from_modules(*nets).to_dict(),
        lambda nets: stack_module_state(nets)[0],
        stack_module_state,
    ],
)
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_loose_weights_with_a_template(stack, device):
    template, params = mlp(6, 8, 2).to(device), stack(members())
    before = snapshot(template)
    summary = summarize(template, input_size=(7, 6), params=params)
    assert (summary.params, summary.macs) == (5 * MEMBER, 5 * 7 * mlp_macs(6, 8, 2))
    assert (summary["*.0"].copies, summary["3.2"].output_shapes) == (5, ((7, 2),))
    assert summary.notes == ()
    assert snapshot(template) == before


def test_loose_weights_with_buffers_and_two_stack_dimensions():
    summary = summarize(normed(), params=stack_module_state([normed(), normed()]))
    assert (summary.params, summary.buffers) == (72, 18)
    grid = torch.stack([TensorDict.from_modules(*members()) for _ in range(2)])
    summary = summarize(mlp(6, 8, 2), torch.randn(1, 6), params=grid)
    assert (summary["*.*.0"].copies, summary.macs) == (10, 10 * mlp_macs(6, 8, 2))


@pytest.mark.parametrize(
    ("spoil", "clue"),
    [
        (lambda p: p.pop("2.bias"), "'2.bias' is missing"),
        (lambda p: p.update({"1.weight": torch.zeros(5)}), "'1.weight' is not a weight"),
        (lambda p: p.update({"0.bias": torch.zeros(5, 9)}), r"'0.bias' has shape \[5, 9\]"),
        (lambda p: p.update({"2.bias": torch.zeros(4, 2)}), r"'2.bias' has stack dimensions \[4\]"),
    ],
)
def test_loose_weights_that_do_not_fit_name_the_first_mismatch(spoil, clue):
    params = stack_module_state(members())[0]
    spoil(params)
    with pytest.raises(ValueError, match=clue):
        summarize(mlp(6, 8, 2), params=params)


def test_a_weight_that_all_members_share_counts_once():
    trunk = nn.Linear(6, 8)
    nets = [nn.Sequential(trunk, nn.Linear(8, 2)) for _ in range(5)]
    summary = summarize(
        copy.deepcopy(nets[0]), params=TensorDict.from_modules(*nets, expand_identical=True)
    )
    assert (summary.params, summary["*"].params_each) == (56 + 5 * 18, 56 + 18)
    assert sum(summary[str(at)].params for at in range(5)) == summary.params
    assert "tied" in codes(summary)


def test_a_store_that_fits_no_template_is_raw_and_the_template_is_not_counted():
    store = TensorDictParams(TensorDict({"a": torch.randn(5, 8, 6), "b": torch.randn(5, 8)}, [5]))
    summary = summarize(Holder(store=store, base=nn.Linear(6, 8, device="meta")))
    assert summary.params == 5 * 56
    assert {layer.copies for layer in summary.layers()} == {1}
    assert "unmatched-store" in codes(summary)


def test_a_snapshot_does_not_displace_the_layer_that_it_was_taken_of():
    net = mlp(6, 8, 2)
    summary = summarize(Holder(net=net, best=copy.deepcopy(net.state_dict())))
    assert (summary.params, summary.trainable_params, summary.notes) == (MEMBER, MEMBER, ())


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.genes = nn.Parameter(torch.randn(5, 14))
        self.blueprint = nn.Linear(6, 2, device="meta")


def test_a_resolver_teaches_another_way_of_stacking():
    class Taught(Flat):
        pass

    @register_resolver(Taught)
    def resolve(module):
        weights = {
            "weight": module.genes[:, :12].unflatten(1, (2, 6)),
            "bias": module.genes[:, 12:],
        }
        return {"population": (module.blueprint, weights)}

    summary = summarize(type("Subclass", (Taught,), {})())
    assert (summary.params, summary.trainable_params, summary.root.weights) == (70, 70, ())
    assert codes(summary) == ["unused-template"]
    assert (summary["population.*"].copies, summary["population.*"].params_each) == (5, 14)


def test_a_faulty_resolver_gets_a_clear_error():
    faulty = type("Faulty", (Flat,), {})
    register_resolver(faulty)(lambda module: [module.blueprint])
    with pytest.raises(TypeError, match="must return"):
        summarize(faulty())
    register_resolver(faulty)(lambda module: {"all": (module.blueprint, {"weight": module.genes})})
    with pytest.raises(ValueError, match="'weight' has shape"):
        summarize(faulty())
    with pytest.raises(TypeError, match="subclass"):
        register_resolver(len)


def run_member(template, weights, x):
    return swap_and_run(template, weights, x)


def swap_and_run(template, weights, x):
    return torch.func.functional_call(template, weights, (x,))


def test_the_code_that_swaps_weights_may_lie_two_helpers_away():
    def run(m, x):
        return torch.vmap(lambda one: run_member(m.base, one, x))(m.weights)

    model = Holder(run, base=mlp(6, 8, 2), weights=stack_module_state(members())[0])
    assert summarize(model).params == 5 * MEMBER


def test_a_critic_kept_beside_its_loss_is_stale_but_for_the_trunk_that_the_actor_shares():
    trunk = TensorDictModule(nn.Linear(6, 6), ["observation"], ["hidden"])
    critic = TensorDictSequential(trunk, q_value(nn.Bilinear(6, 2, 1)))
    loss = sac(policy(nn.Linear(6, 4), trunk, key="hidden"), critic, separate_losses=True)
    summary = summarize(Holder(critic=critic, loss=loss))
    assert (summary["critic"].params, summary["critic"].tags) == (42, ("template",))
    assert summary.params == 42 + 28 + 2 * 13 + 1
