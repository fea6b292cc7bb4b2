import psutil
import torch

from actors.rollout.pages import discard


def test_a_discarded_tensor_frees_its_memory_and_spares_its_neighbours():
    before, cache, after = torch.ones(9), torch.ones(2**24 + 3), torch.ones(9)
    held = psutil.Process().memory_info().rss
    discard([cache, before[:0]])
    assert held - psutil.Process().memory_info().rss > 0.9 * cache.nbytes
    assert not cache[1024:-1024].any()
    assert cache.fill_(2).min() == 2
    assert before.all()
    assert after.all()
