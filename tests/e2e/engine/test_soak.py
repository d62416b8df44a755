"""A few rounds of `make soak`."""

from tests.soak.rollouts import FAMILY
from tests.soak.rounds import FLAGS, Rounds


def test_answers_stay_right_through_swaps_roll_outs_cancellations_and_kills(serve, tiny):
    daemon = serve(tiny.model(FAMILY), *FLAGS)
    rounds = Rounds(daemon, tiny, seed=1)
    for _ in range(3):
        rounds.run_one()
    assert {"worker kills", "roll-outs", "requests cancelled"} <= set(rounds.counts)
    assert rounds.counts["tokens checked"] > 1000 and daemon.status()["totals"]["evictions"] > 0
