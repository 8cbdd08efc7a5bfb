"""Each array kernel beside its NumPy reference, at two sizes ten times apart."""

from functools import partial

import numpy as np

from fastrl import arrays
from tests.references import arrays as reference

ENVS = 16
WIDTH = 17


class _Pair:
    """`calls` builds the same work twice: with fastrl, and with the reference."""

    params = (["fastrl", "numpy"], [3_200, 32_000])
    param_names = ("implementation", "rows")

    def setup(self, implementation, rows):
        self.call = self.calls(np.random.default_rng(0), rows)[implementation == "numpy"]

    def time_call(self, *_):
        self.call()

    def peakmem_call(self, *_):
        self.call()


def same_call(name, *arguments, **options):
    return [partial(getattr(module, name), *arguments, **options) for module in (arrays, reference)]


def rollout(rng, rows):
    """Rewards, values, next values, terminated and truncated."""
    shape = (rows // ENVS, ENVS)
    return *rng.random((3, *shape), np.float32), *(rng.random((2, *shape)) < 0.01)


def paths(rng, rows):
    return rng.random((rows, WIDTH), np.float32), arrays.path_lengths(rng.random(rows) < 0.02)


class Gae(_Pair):
    def calls(self, rng, rows):
        return same_call("gae", *rollout(rng, rows))


class DiscountedSums(_Pair):
    def calls(self, rng, rows):
        return same_call("discounted_sums", *rollout(rng, rows)[2:4])


class NStepReturns(_Pair):
    def calls(self, rng, rows):
        return same_call("n_step_returns", *rollout(rng, rows)[1:], n_step=5)


class CenterAdvantages(_Pair):
    def calls(self, rng, rows):
        return same_call("center_advantages", rng.random(rows, np.float32), valid=rng.random(rows) < 0.99)


class ScaleRewards(_Pair):
    def calls(self, rng, rows):
        rewards, terminated, truncated = rollout(rng, rows)[2:]

        def plain():
            seen = reference.running_returns(rewards, terminated | truncated, np.ones_like(truncated), 0.99)
            return reference.normalize(rewards, 0, seen.var(), 10)

        return partial(arrays.RewardScaler(ENVS), rewards, terminated, truncated), plain


class MergeRewards(_Pair):
    def calls(self, rng, rows):
        (rewards, scores), lengths = rng.random((2, rows), np.float32), paths(rng, rows)[1]
        handler = arrays.RewardHandler({"critic": arrays.RewardStream()}, normalize_rewards=True)
        return (
            partial(handler.merge, rewards, {"critic": scores}, lengths=lengths),
            lambda: rewards + reference.divide_by_moving_deviation(scores, lengths, 0.01)[0],
        )


class UpdateStats(_Pair):
    def calls(self, rng, rows):
        batch = rng.random((rows, WIDTH), np.float32)
        return partial(arrays.RunningStats(WIDTH).update, batch), partial(reference.moments, batch)


class MergeMoments(_Pair):
    def calls(self, rng, rows):
        groups = (np.full(rows, 200.0), *rng.random((2, rows, WIDTH)))
        return partial(arrays.RunningStats(WIDTH).merge_moments, *groups), partial(reference.merge_moments, *groups)


class Normalize(_Pair):
    def calls(self, rng, rows):
        batch, stats = rng.random((rows, WIDTH), np.float32), arrays.RunningStats(WIDTH)
        stats.update(batch)
        return partial(stats.normalize, batch, clip=5), partial(reference.normalize, batch, stats.mean, stats.var, 5)


class Bins(_Pair):
    def calls(self, rng, rows):
        scores, low, high = rng.random((rows, 60), np.float32), -np.ones(6), np.ones(6)
        bins = arrays.ActionBins("uniform:10", low, high)
        return partial(bins, scores), partial(reference.uniform_bins, scores, low, high, 10)


class WeightedNoise(_Pair):
    def calls(self, rng, rows):
        table = arrays.NoiseTable(5_000_000)
        arguments = table.sample_offsets(rng, 512, rows), rng.normal(size=512), rows
        return partial(table.weighted_sum, *arguments), partial(reference.weighted_sum, table.noise, *arguments)


class CenteredRanks(_Pair):
    def calls(self, rng, rows):
        return same_call("centered_ranks", rng.random(rows))


class Softmax(_Pair):
    def calls(self, rng, rows):
        return same_call("softmax", rng.random((rows, 6), np.float32))


class SampleCategorical(_Pair):
    def calls(self, rng, rows):
        return same_call("sample_categorical", rng, logits=rng.random((rows, 6), np.float32))


class SplitPaths(_Pair):
    def calls(self, rng, rows):
        return same_call("split_paths", *paths(rng, rows))


class PadPaths(_Pair):
    def calls(self, rng, rows):
        return same_call("pad_paths", *paths(rng, rows))


class UnpadPaths(_Pair):
    def calls(self, rng, rows):
        padded, valid = arrays.pad_paths(*paths(rng, rows))
        return partial(arrays.unpad_paths, padded, valid.sum(axis=1)), lambda: padded[valid]


class HistoryWindows(_Pair):
    def calls(self, rng, rows):
        steps = rng.random((rows // ENVS, ENVS, WIDTH), np.float32)
        return same_call("history_windows", steps, past=3, stride=2, ends=rollout(rng, rows)[-1])
