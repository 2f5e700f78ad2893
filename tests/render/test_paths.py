from made_up import routed_step


def test_a_member_has_its_share_of_the_step_and_its_own_experts():
    member = routed_step()["team.1"]
    assert (member.macs, member.backward_macs, member.saved_bytes) == (150, 300, 40)
    assert member.weights[0].batched_stats.norm == (4.0, 5.0, 6.0, 7.0)
