"""Convex problems on non-IID data: the exact rules reach the optimum, where plain gossip stalls.

bfrun -np 4 python examples/decentralized_optimization.py --task logistic_regression
"""

import argparse
from pathlib import Path

import torch

import bluefog_lite as bf

METHODS = ["atc", "exact_diffusion", "gradient_tracking", "push_diging"]
REGULARIZATION = 0.05


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--task", choices=["least_squares", "logistic_regression"], default="least_squares")
    add("--method", nargs="+", default=METHODS, help="algorithms of bf.DistributedOptimizer")
    add("--topology", default="ring", help="a name or a file")
    add("--data-size", type=int, default=200, help="samples on each rank")
    add("--data-dim", type=int, default=10)
    add("--max-iters", type=int, default=600)
    add("--lr", type=float, help="by default 0.4 over the largest curvature of any rank")
    add("--save-plot-file", type=Path, default=Path("optimization_plot.png"), metavar="FILE")
    arguments = parser.parse_args()
    if min(arguments.data_size, arguments.data_dim, arguments.max_iters) < 1:
        parser.error("--data-size, --data-dim and --max-iters must be at least 1")
    return arguments


def make_loss(task: str, size: int, dimension: int):
    """This rank's. Its inputs have their own scale, and its answers come from its own weights."""
    torch.manual_seed(bf.rank())
    inputs = torch.randn(size, dimension) * (0.8 + 0.4 * torch.rand(dimension))
    answers = inputs @ (1 + torch.randn(dimension)) + 0.3 * torch.randn(size)
    if task == "least_squares":
        return lambda x: (inputs @ x - answers).square().mean() / 2

    def logistic(x: torch.Tensor) -> torch.Tensor:
        fit = -torch.nn.functional.logsigmoid(answers.sign() * (inputs @ x)).mean()
        return fit + REGULARIZATION * x.square().sum() / 2

    return logistic


def centralized_optimum(loss, dimension: int) -> torch.Tensor:
    """Newton's method on the mean of all ranks' losses."""
    x = torch.zeros(dimension)
    for _ in range(12):
        derivatives = [torch.func.grad(loss)(x), torch.autograd.functional.hessian(loss, x)]
        gradient, hessian = bf.allreduce(derivatives)
        x = x - torch.linalg.pinv(hessian, hermitian=True) @ gradient
    return x


def solve(method: str, loss, optimum: torch.Tensor, arguments) -> torch.Tensor:
    """The root mean square distance of the ranks from the optimum, after each iteration."""
    model = torch.nn.ParameterList([torch.zeros_like(optimum)])
    topology = None if method == "gradient_allreduce" else arguments.topology
    inner = torch.optim.SGD(model.parameters(), lr=arguments.lr)
    # The drift correction would remove the bias that this example shows in plain "atc".
    options = {"algorithm": method, "topology": topology, "drift_correction": False}
    optimizer = bf.DistributedOptimizer(inner, model, **options)
    squares = []
    for _ in range(arguments.max_iters):
        optimizer.zero_grad()
        loss(model[0]).backward()
        optimizer.step()
        squares.append((model[0].detach() - optimum).square().sum())
    return bf.allreduce(torch.stack(squares)).sqrt()


def plot(curves: dict[str, torch.Tensor], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (method, distances) in enumerate(curves.items()):
        axes.semilogy(distances.clamp(min=1e-16), ["-", "-", "--", ":"][index % 4], label=method)
    axes.set(title=title, xlabel="iteration", ylabel="distance from the centralized optimum")
    axes.grid(alpha=0.3)
    axes.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    print(f"plot: {file.resolve()}")


def main() -> None:
    arguments = parse_arguments()
    bf.init()
    torch.set_default_dtype(torch.float64)
    loss = make_loss(arguments.task, arguments.data_size, arguments.data_dim)
    optimum = centralized_optimum(loss, arguments.data_dim)
    hessian = torch.autograd.functional.hessian(loss, torch.zeros_like(optimum))
    arguments.lr = arguments.lr or 0.4 / bf.allgather(torch.linalg.eigvalsh(hessian)).max().item()
    curves = {method: solve(method, loss, optimum, arguments) for method in arguments.method}
    if bf.rank() == 0:
        for method, distances in curves.items():
            print(f"{method:<24}distance {distances[-1]:.1e}")
        title = f"{arguments.task.replace('_', ' ')} on {bf.size()} ranks: {arguments.topology}"
        plot(curves, title, arguments.save_plot_file)


if __name__ == "__main__":
    main()
