"""Programs that each stress one part of the compiler or of a transform, beside the peer that is best at them.

    python benchmarks/hard_cases.py [REGEX] [--peers]

Times are the least CPU time of a warm call, so run it on one thread: OMP_NUM_THREADS=1, or taskset for JAX's sake.
"""

import argparse
import re
import time
from functools import partial

import numpy as np

import autodiff as ad

rng = np.random.default_rng(0)


def network(xp, weights, x):
    for w in weights[:-1]:
        x = xp.tanh(x @ w)
    return x @ weights[-1]


def pair_energy(xp, x):
    r2 = xp.sum((x[:, None] - x) ** 2, axis=-1) + xp.eye(len(x))
    return xp.sum((1 - xp.eye(len(x))) * (r2**-6 - r2**-3))


def taylor_problem(name):
    """A scalar function of one point, the points, and whether they are a batch."""
    if name == "network":
        weights = [rng.normal(size=shape) / shape[0] ** 0.5 for shape in [(10, 64), (64, 64), (64, 64), (64,)]]
        return lambda xp, x: network(xp, weights, x), rng.normal(size=(256, 10)), True
    return pair_energy, np.indices((4, 4, 4)).reshape(3, -1).T + 0.1 * rng.normal(size=(64, 3)), False


def jet(name):
    f, x, _ = taylor_problem(name)
    v = rng.normal(size=x.shape)

    def by_jet(transform, xp):
        return lambda x, v: transform(partial(f, xp), (x,), ((v, *[xp.zeros(x.shape)] * 3),))[1][-1]

    def peers(jax):
        from jax.experimental.jet import jet

        def nested(x, v):
            g = partial(f, jax.numpy)
            for _ in range(4):
                g = lambda x, g=g: jax.jvp(g, (x,), (v,))[1]  # noqa: E731
            return g(x)

        return {"jet": by_jet(jet, jax.numpy), "nested jvp": nested}

    return ad.jit(by_jet(ad.jet, np)), (x, v), ("jax", peers)


def laplacian(name):
    f, x, is_batch = taylor_problem(name)

    def peers(jax):
        from jax.experimental.jet import jet

        xp, g = jax.numpy, partial(f, jax.numpy)

        def summed(second):
            return lambda x: jax.vmap(partial(second, x))(xp.eye(x.size).reshape(-1, *x.shape)).sum()

        ways = {
            "hessian": lambda x: xp.trace(jax.hessian(g)(x).reshape(x.size, x.size)),
            "jvp of jvp": summed(lambda x, v: jax.jvp(lambda x: jax.jvp(g, (x,), (v,))[1], (x,), (v,))[1]),
            "jet": summed(lambda x, v: jet(g, (x,), ((v, xp.zeros(x.shape)),))[1][1]),
        }
        return {label: jax.vmap(way) if is_batch else way for label, way in ways.items()}

    ours = ad.laplacian(partial(f, np))
    return ad.jit(ad.vmap(ours) if is_batch else ours), (x,), ("jax", peers)


def pair_hessian():
    def energy(xp, x):
        return xp.sum(xp.sqrt(1 + xp.sum((x[:, None] - x) ** 2, -1)))

    peers = lambda jax: {"hessian": jax.hessian(partial(energy, jax.numpy))}  # noqa: E731
    return ad.jit(ad.hessian(partial(energy, np))), (rng.random((200, 3)),), ("jax", peers)


def mesh_jacobian():
    side = 200
    nodes = np.arange(side * side).reshape(side, side)
    pairs = [(nodes[1:], nodes[:-1]), (nodes[:, 1:], nodes[:, :-1]), (nodes[1:, 1:], nodes[:-1, :-1])]
    first, second = (np.concatenate([pair[end].ravel() for pair in pairs]) for end in (0, 1))

    def forces(x):
        d = x[first] - x[second]
        pull = d * (1 - 1 / np.linalg.norm(d, axis=1, keepdims=True))
        total = np.zeros(x.shape)
        np.add.at(total, first, -pull)
        np.add.at(total, second, pull)
        return total

    return ad.jit(ad.jacobian(forces, sparse=True)), (rng.normal(size=(side * side, 3)),), None


def monte_carlo():
    def price(p, noise):
        spot, variance, mean = np.full(noise.shape[2], p[0]), np.full(noise.shape[2], p[1]), 0.0
        for z in noise:
            root = np.sqrt(np.abs(variance))
            spot = spot * (1 + 0.01 * p[2] + 0.1 * root * z[0])
            variance = variance + 0.01 * p[3] * (p[1] - variance) + 0.01 * p[4] * root * z[1]
            mean = mean + spot / len(noise)
        return np.mean(np.maximum(mean - 1, 0))

    return ad.jit(ad.grad(price)), (np.array([1, 0.04, 0.03, 1.5, 0.3]), rng.normal(size=(100, 2, 50_000))), None


def stencil(axes):
    def energy(u):
        for _ in range(3):
            near = sum(np.roll(u, shift, axis) for axis in axes for shift in (1, -1))
            u = u + 0.1 * (near - 4 * u) - 0.01 * u**3
        return np.sum(u**2)

    return ad.jit(ad.grad(energy)), (rng.normal(size=(96, 96, 96)),), None


def sliced_stencil(leading):
    def energy(u):
        if leading:
            return np.sum((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]) ** 2)
        return np.sum((u[:, 2:, 1:-1] + u[:, :-2, 1:-1] + u[:, 1:-1, 2:] + u[:, 1:-1, :-2] - 4 * u[:, 1:-1, 1:-1]) ** 2)

    return ad.jit(ad.grad(energy)), (rng.normal(size=(96, 96, 96)),), None


def conv_net():
    shapes = (3, 3, 3, 32), (3, 3, 32, 64), (8 * 8 * 64, 10)
    weights = [(0.1 * rng.normal(size=shape)).astype(np.float32) for shape in shapes]
    images = rng.normal(size=(32, 32, 32, 3)).astype(np.float32)

    def loss(weights, x):
        for w in weights[:2]:
            x = ad.ops.max_pool(np.maximum(ad.ops.conv2d(x, w, 1, "SAME"), 0), 2)
        return np.mean((x.reshape(len(x), -1) @ weights[2]) ** 2)

    def peers(torch):
        own = [torch.tensor(w.transpose(3, 2, 0, 1).copy() if w.ndim == 4 else w, requires_grad=True) for w in weights]

        def gradient(x):
            for w in own[:2]:
                x = torch.max_pool2d(torch.relu(torch.conv2d(x, w, padding=1)), 2)
            return torch.autograd.grad(torch.mean((x.permute(0, 2, 3, 1).reshape(len(x), -1) @ own[2]) ** 2), own)

        last = torch.tensor(images).permute(0, 3, 1, 2)
        return {"channels last": partial(gradient, last), "channels first": partial(gradient, last.contiguous())}

    return ad.jit(ad.grad(loss)), (weights, images), ("torch", peers)


def large_product():
    def loss(xp, w, x):
        return xp.sum(xp.tanh(x @ w))

    arguments = [(rng.normal(size=(2600, 2600)) / 50).astype(np.float32) for _ in range(2)]
    peers = lambda jax: {"grad": jax.grad(partial(loss, jax.numpy))}  # noqa: E731
    return ad.jit(ad.grad(partial(loss, np))), arguments, ("jax", peers)


def elementwise_tape():
    def loss(xp, x):
        y = xp.exp(-x * x) * xp.sin(3 * x) + xp.log1p(x * x) / (2 + xp.cos(x))
        return xp.sum(xp.tanh(y) * x + y**2)

    x = rng.normal(size=2_000_000)

    def peers(torch):
        own = torch.tensor(x, requires_grad=True)
        return {"eager": lambda: torch.autograd.grad(loss(torch, own), own)}

    return ad.grad(partial(loss, np)), (x,), ("torch", peers)


CASES = {
    "jet of a network": partial(jet, "network"),
    "jet of a pair potential": partial(jet, "pairs"),
    "laplacian of a network": partial(laplacian, "network"),
    "laplacian of a pair potential": partial(laplacian, "pairs"),
    "hessian of 200 particles": pair_hessian,
    "sparse jacobian of a mesh": mesh_jacobian,
    "monte carlo paths": monte_carlo,
    "rolled stencil, leading axes": partial(stencil, (0, 1)),
    "rolled stencil, last axes": partial(stencil, (1, 2)),
    "sliced stencil, leading axes": partial(sliced_stencil, True),
    "sliced stencil, last axes": partial(sliced_stencil, False),
    "float32 conv net": conv_net,
    "large float32 product": large_product,
    "elementwise code on the tape": elementwise_tape,
}


def seconds(call):
    """The first call's CPU time, and the least of the later ones."""
    times = []
    while len(times) < 4 or sum(times[1:]) < 0.3:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return times[0], min(times[1:])


def peer_calls(library, ways, arguments):
    if library == "torch":
        import torch

        return ways(torch)
    import jax

    jax.config.update("jax_enable_x64", True)
    placed = jax.device_put(arguments)
    return {label: lambda f=jax.jit(f): jax.block_until_ready(f(*placed)) for label, f in ways(jax).items()}  # noqa: B008


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", default="")
    parser.add_argument("--peers", action="store_true", help="time JAX or PyTorch too")
    options = parser.parse_args()
    for name in filter(re.compile(options.only).search, CASES):
        ours, arguments, peer = CASES[name]()
        first, warm = seconds(partial(ours, *arguments))
        line = f"{name:32}{warm * 1e3:10.3f} ms, first call {first:.2f} s"
        if options.peers and peer:
            best, label = min((seconds(call)[1], label) for label, call in peer_calls(*peer, arguments).items())
            line += f"; {best / warm:.2f}x {peer[0]} ({label}, {best * 1e3:.3f} ms)"
        print(line, flush=True)


if __name__ == "__main__":
    main()
