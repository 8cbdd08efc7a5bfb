"""Every kind of network and the on-policy losses in plain float64 NumPy."""

import numpy as np

ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "lrelu": lambda x: np.where(x > 0, x, 0.2 * x),
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def convolve(images, filters, stride, padding=0):
    size = len(filters)
    margins = [(padding, padding)] * 2
    if padding == "same":  # Every pixel that the stride reaches gets an output.
        missing = [max((-(-side // stride) - 1) * stride + size - side, 0) for side in images.shape[1:3]]
        margins = [(count // 2, (count + 1) // 2) for count in missing]
    images = np.pad(images, [(0, 0), *margins, (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(images, (size, size), axis=(1, 2))[:, ::stride, ::stride]
    return np.einsum("nhwcij,ijcf->nhwf", patches, filters)


def forward(spec, flat, x, memory=None):
    """(outputs, the last layer's inputs, the next memory) for rows of scaled inputs."""
    w, f, encoder = spec.named(np.asarray(flat, float)), ACTIVATIONS[spec.activation], spec.encoder

    def affine(name, x):
        return x @ w[f"{name}/w"] + w[f"{name}/b"]

    def normalised(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}/gain"] + w[f"{name}/shift"]

    def encoded(prefix, x):
        for i, (_, _, *placement) in enumerate(encoder.convolutions):
            x = convolve(x, w[f"{prefix}conv{i}/w"], *placement) + w[f"{prefix}conv{i}/b"]
            x = f(normalised(f"{prefix}conv{i}", x) if encoder.normalised else x)
        return x.reshape(len(x), -1)

    if encoder:
        *images, others = np.hsplit(x, np.cumsum(np.prod(encoder.images, axis=1)))
        images = [image.reshape(-1, *shape) for image, shape in zip(images, encoder.images, strict=True)]
        x = np.hstack([encoded(f"image{i}_" if i else "", image) for i, image in enumerate(images)])
    for i in range(len(spec.hidden) + 1):
        if encoder and i == encoder.join_after:
            x = np.hstack([x, others])
        if i < len(spec.hidden):
            x = affine(f"l{i}", x)
            x = f(normalised(f"l{i}", x) if spec.layer_norm else x)
    if spec.recurrent == "gru":
        (xr, xz, xn), (hr, hz, hn) = np.hsplit(affine("gru_input", x), 3), np.hsplit(affine("gru_state", memory), 3)
        z = sigmoid(xz + hz)
        x = memory = (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * memory
    elif spec.recurrent == "lstm":
        h, c = np.hsplit(memory, 2)
        i, f, g, o = np.hsplit(affine("lstm_input", x) + affine("lstm_state", h), 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        x = sigmoid(o) * np.tanh(c)
        memory = np.hstack([x, c])
    return affine("out", x), x, memory


def unroll(spec, flat, x, starts, stored):
    """Outputs for (T, N) inputs. Where `starts` is set, the memory is taken from `stored`."""
    outputs, memory = [], stored[0]
    for t in range(len(x)):
        output, _, memory = forward(spec, flat, x[t], np.where(starts[t, :, None], stored[t], memory))
        outputs.append(output)
    return np.stack(outputs)


def log_softmaxes(outputs, counts, masks=True):
    scores = np.where(masks, outputs[..., : sum(counts)], -np.inf)
    groups = np.split(scores, np.cumsum(counts)[:-1], axis=-1)
    return [group - np.logaddexp.reduce(group, axis=-1, keepdims=True) for group in groups]


class Categorical:
    def __init__(self, outputs, counts, masks=True):
        self.groups = log_softmaxes(outputs, counts, masks)

    def log_prob(self, samples):
        indices = samples.astype(int)
        return sum(np.take_along_axis(g, indices[..., i, None], -1)[..., 0] for i, g in enumerate(self.groups))

    def entropy(self):
        return -sum((np.exp(g) * np.nan_to_num(g)).sum(-1) for g in self.groups)

    def kl(self, other):
        pairs = zip(self.groups, other.groups, strict=True)
        return sum((np.exp(p) * (np.nan_to_num(p) - np.nan_to_num(q))).sum(-1) for p, q in pairs)


class Normal:
    def __init__(self, mean, log_std):
        self.mean, self.std = mean, np.broadcast_to(np.exp(log_std), mean.shape)

    def log_prob(self, samples):
        return (-0.5 * ((samples - self.mean) / self.std) ** 2 - np.log(self.std * np.sqrt(2 * np.pi))).sum(-1)

    def entropy(self):
        return np.log(self.std * np.sqrt(2 * np.pi * np.e)).sum(-1)

    def kl(self, other):
        spread = (self.std**2 + (self.mean - other.mean) ** 2) / (2 * other.std**2)
        return (np.log(other.std / self.std) + spread - 0.5).sum(-1)


class Product:
    """Choices among `counts` outputs each, and then a normal entry for each log_std."""

    def __init__(self, outputs, counts, log_std, masks=True):
        self.choices = Categorical(outputs, counts, masks)
        self.normal = Normal(outputs[..., sum(counts) : sum(counts) + len(log_std)], log_std)

    def log_prob(self, samples):
        entries = len(self.choices.groups)
        return self.choices.log_prob(samples[..., :entries]) + self.normal.log_prob(samples[..., entries:])

    def entropy(self):
        return self.choices.entropy() + self.normal.entropy()

    def kl(self, other):
        return self.choices.kl(other.choices) + self.normal.kl(other.normal)


def gradient(function, point, step=1e-6):
    """By central differences."""
    point = np.asarray(point, float)
    return np.array([(function(point + d) - function(point - d)) / (2 * step) for d in step * np.eye(len(point))])
