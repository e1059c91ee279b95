import numpy as np
from graphs import parse

import onnx_exec

DRAWS = """g (float[2000] chance) => (float[N] normal, double[N] uniform, bool[N] coin, int32[1, N] die) {
    normal = RandomNormal<shape = [2000], mean = 3.0, scale = 2.0>()
    uniform = RandomUniformLike<low = -1.0, high = 5.0, dtype = 11>(chance)
    coin = Bernoulli<dtype = 9>(chance)
    die = Multinomial<sample_size = 2000>(logits)
}"""
FEEDS = {"chance": np.full(2000, 0.2, np.float32)}


def session(device, seed):
    logits = np.float32([[np.log(1), -np.inf, np.log(3)]])
    return onnx_exec.InferenceSession(parse(DRAWS, logits=logits), device, seed=seed)


def test_draws_follow_their_distributions(device):
    results = normal, uniform, coin, die = session(device, 0).run(None, FEEDS)
    assert [y.dtype for y in results] == [np.float32, np.float64, bool, np.int32]
    np.testing.assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.15)
    np.testing.assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [-1, 2, 5], atol=0.15)
    np.testing.assert_allclose([coin.mean(), *np.bincount(die[0]) / 2000], [0.2, 0.25, 0, 0.75], atol=0.04)


def test_a_seed_repeats_a_session_but_not_a_call(device):
    first, second = session(device, 1), session(device, 1)
    for a, b, later in zip(first.run(None, FEEDS), second.run(None, FEEDS), first.run(None, FEEDS)):
        assert np.array_equal(a, b)
        assert not np.array_equal(a, later)
