"""NumPy programs in the style of real numerical code. Each comes with a maker of inputs."""

import numpy as np


def jacobi(grid, scratch):
    for _ in range(3):
        scratch[1:-1, 1:-1] = 0.25 * (
            grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        )
        grid[1:-1, 1:-1] = scratch[1:-1, 1:-1]


def wave(u):
    previous, current = u.copy(), u.copy()
    for _ in range(5):
        following = np.zeros_like(u)
        laplacian = np.roll(current, 1) - 2 * current + np.roll(current, -1)
        following[1:-1] = (2 * current - previous + 0.1 * laplacian)[1:-1]
        previous, current = current, following
    return current


def lu(a):
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.tril(a, -1) + np.eye(len(a)), np.triu(a)


def cholesky(b):
    a = b @ b.T + np.identity(len(b))
    lower = np.zeros(a.shape)
    for i in range(len(a)):
        for j in range(i):
            lower[i, j] = (a[i, j] - lower[i, :j] @ lower[j, :j]) / lower[j, j]
        lower[i, i] = np.sqrt(a[i, i] - np.dot(lower[i, :i], lower[i, :i]))
    return lower


def conjugate_gradient(m, b):
    a = m.T @ m + np.eye(len(b))
    x = np.zeros(len(b))
    residual = b - a @ x
    direction = residual.copy()
    for _ in range(4):
        norm = residual @ residual
        step = norm / (direction @ a @ direction)
        x += step * direction
        residual -= step * (a @ direction)
        direction = residual + (residual @ residual) / norm * direction
    return x


def n_body(position, velocity, mass):
    for _ in range(3):
        offset = position[None] - position[:, None]
        inverse = (offset**2).sum(-1)
        inverse[inverse > 0] = inverse[inverse > 0] ** -1.5
        velocity += 0.01 * np.einsum("ijk,ij,j->ik", offset, inverse, mass)
        position += 0.01 * velocity
    return 0.5 * np.sum(mass[:, None] * velocity**2)


def fft(x):
    if len(x) == 1:
        return x.astype(complex)
    even, odd = fft(x[::2]), fft(x[1::2])
    odd *= np.exp(-2j * np.pi * np.arange(len(odd)) / len(x))
    return np.concatenate([even + odd, even - odd])


def k_means(points):
    centres = points[:2].copy()
    for _ in range(3):
        labels = np.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
        for k in range(len(centres)):
            centres[k] = points[labels == k].mean(axis=0)
    return centres, labels


def transformer(tokens, embedding, attention, mlp):
    def normalise(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def softmax(x):
        weights = np.exp(x - np.max(x, axis=-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    x = embedding[tokens]
    mask = (1 - np.tri(len(x))) * -1e10
    projected = np.split(normalise(x) @ attention, 3, axis=-1)
    heads = zip(*(np.split(part, 2, axis=-1) for part in projected), strict=True)
    x = x + np.hstack([softmax(q @ k.T / np.sqrt(q.shape[-1]) + mask) @ v for q, k, v in heads])
    x = x + np.tanh(normalise(x) @ mlp) @ mlp.T
    return normalise(x) @ embedding.T


def floyd_warshall(distance):
    for k in range(len(distance)):
        np.minimum(distance, np.add.outer(distance[:, k], distance[k]), out=distance)


def mandelbrot(real, imaginary):
    c = real + 1j * imaginary[:, None]
    z, counts = np.zeros(c.shape, complex), np.zeros(c.shape, int)
    for n in range(6):
        inside = np.abs(z) < 2
        counts[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


def convolution(image, kernel):
    padded = np.pad(image, 1)
    out = np.empty(image.shape, dtype=image.dtype)
    for i, j in np.ndindex(*image.shape):
        out[i, j] = np.sum(padded[i : i + 3, j : j + 3] * kernel)
    return out


def particle_histogram(position):
    position += 0.1 * np.random.standard_normal(position.shape)
    cells = np.clip((position + 3).astype(int), 0, 5)
    counts = np.zeros(6)
    np.add.at(counts, cells, 1)
    return counts


def normal(*shapes):
    return lambda: tuple(np.random.standard_normal(shape) for shape in shapes)


NUMERICAL = {
    jacobi: normal((6, 6), (6, 6)),
    wave: normal(12),
    lu: normal((5, 5)),
    cholesky: normal((4, 4)),
    conjugate_gradient: normal((5, 5), 5),
    n_body: normal((4, 3), (4, 3), 4),
    fft: normal(8),
    k_means: normal((20, 2)),
    transformer: lambda: (np.random.randint(0, 9, 5), *normal((9, 8), (8, 24), (8, 16))()),
    floyd_warshall: lambda: (np.random.rand(5, 5),),
    mandelbrot: normal(5, 4),
    convolution: normal((4, 4), (3, 3)),
    particle_histogram: normal(30),
}
