import torch.distributed as dist

from overbrim.distributed.fresh_store import fresh_store


class RankOneHurries(dist.HashStore):
    """Just after the leader finds rank 1 absent, it arrives, and asks for its next prefix."""

    def check(self, keys):
        found = super().check(keys)
        if keys[0].endswith("/here/1") and not found:
            self.set(keys[0], "first")
            self.set("asks/1", "second")
        return found


def test_the_leader_leaves_a_ranks_next_question_for_its_own_next_call():
    store = RankOneHurries()
    store.set("asks/1", "first")
    fresh_store(store, 0, [0, 1], seconds=5)
    assert not store.check(["answer/second"])
    assert store.check(["answer/first"])
